// The commands, each in a file of its name. `train` is in train.cu. Results go to standard output, from rank 0.
#pragma once

#include "commands/flags/settings.h"
#include "parallel/comm/world.h"

namespace titanite {

// Joins the other ranks, reads the command line, and runs its command. An error ends the whole job, with status 1 or 2.
using Train = void (*)(const Settings& settings, World& world);
int run_program(int argc, char** argv, Train train);

// Every rank takes part.
void run_eval(const Settings& settings, World& world);
void run_generate(const Settings& settings, World& world);
void run_check(const KernelSettings& settings, const MachineSettings& machine, World& world);
void run_microbench(const KernelSettings& settings, const MachineSettings& machine, World& world);

void run_plan(const Settings& settings, const World& world);  // only a lone process may

// One rank is enough.
void run_inspect(const Settings& settings);
void run_prepare(const Settings& settings);
void run_new(const NewSettings& settings);
void run_export(const ExportSettings& settings);

}  // namespace titanite
