// The commands, each in a file of its name. `train` is in train.cu. Results go to standard output, from rank 0.
#pragma once

#include "commands/flags/options.h"
#include "parallel/comm/world.h"

namespace titanite {

// Joins the other ranks, reads the command line, and runs its command. An error ends the whole job, with status 1 or 2.
using Train = void (*)(const Options& options, World& world);
int run_program(int argc, char** argv, Train train);

// Every rank takes part.
void run_eval(const Options& options, World& world);
void run_generate(const Options& options, World& world);
void run_check(const Options& options, World& world);
void run_microbench(const Options& options, World& world);

void run_plan(const Options& options, const World& world);  // only a lone process may

// One rank is enough.
void run_inspect(const Options& options);
void run_prepare(const Options& options);
void run_new(const Options& options);
void run_export(const Options& options);

}  // namespace titanite
