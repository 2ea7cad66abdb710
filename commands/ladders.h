// titanite microbench --ladder: each rung of a ladder, checked and then timed.
#pragma once

#include "commands/options.h"
#include "parallel/world.h"

namespace titanite {

void run_ladders(const Options& options, World& world);

}  // namespace titanite
