// titanite microbench --ladder: each rung of a ladder, checked and then timed.
#pragma once

#include "commands/flags/settings.h"
#include "parallel/comm/world.h"

namespace titanite {

void run_ladders(const KernelSettings& settings, const MachineSettings& machine_settings, World& world);

}  // namespace titanite
