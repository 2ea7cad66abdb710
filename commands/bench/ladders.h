// titanite microbench --ladder: each rung of a ladder, checked and then timed.
#pragma once

#include "commands/flags/options.h"
#include "parallel/comm/world.h"

namespace titanite {

void run_ladders(const Options& options, World& world);

}  // namespace titanite
