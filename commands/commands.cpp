#include "commands/commands.h"

#include <malloc.h>

#include <cstdio>

#include "commands/flags/command_line.h"
#include "commands/setup/find_gpu.h"
#include "commands/train/run_folder.h"
#include "commands/train/stop.h"
#include "parallel/comm/watchdog.h"

namespace titanite {
namespace {

void run_command(const CommandLine& line, World& world, Train train) {
    const Options& options = line.options;
    const bool first = world.rank() == 0;
    if (!line.answer.empty()) {
        if (first) fmt::print("{}", line.answer);
        return;
    }
    const Watchdog watchdog(world, options.timeout);
    switch (options.command) {
        case Command::train:
            return run_in_folder(options.out, [&] { train(options, world); });
        case Command::eval:
            return run_eval(with_dtype(options, world), world);
        case Command::generate:
            return run_generate(with_dtype(options, world), world);
        case Command::check:
            return run_check(options, world);
        case Command::microbench:
            return run_microbench(options, world);
        case Command::inspect:
            return first ? run_inspect(options) : void();
        case Command::prepare:
            return first ? run_prepare(options) : void();
        case Command::export_model:
            return first ? run_export(options) : void();
        case Command::plan:
            return run_plan(with_dtype(options, world), world);
        case Command::new_model:
            return first ? run_new(options) : void();
    }
}

}  // namespace

int run_program(int argc, char** argv, Train train) {
    // Each image's pixels, and the buffers of any product left to oneDNN, come from malloc. These keep the heap from
    // handing them back to the system in between, to be faulted in again.
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
    catch_stop_signal();
    World world;
    try {
        run_command(parse_command_line(argc, argv), world, train);
        if (std::fflush(stdout) != 0) throw RunError("cannot write to standard output");
    } catch (const InputError& error) {
        world.fail(2, error.what());
    } catch (const std::exception& error) {
        world.fail(1, error.what());
    }
    return 0;
}

}  // namespace titanite
