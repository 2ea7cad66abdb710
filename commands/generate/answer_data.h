// generate --data: every rank has the whole model and answers some of the records, and rank 0 prints them in order.
#pragma once

#include "commands/setup/model_source.h"
#include "parallel/comm/world.h"

namespace titanite {

void answer_data(const Settings& settings, const ModelSource& source, World& world);

}  // namespace titanite
