#include "commands/commands.h"

#include <malloc.h>

#include <cstdio>

#include "commands/flags/command_line.h"
#include "commands/setup/find_gpu.h"
#include "commands/setup/recommender_setup.h"
#include "commands/train/stop.h"
#include "core/error.h"
#include "core/text.h"
#include "parallel/comm/host_share.h"
#include "parallel/comm/watchdog.h"

namespace titanite {
namespace {

void run_command(const Settings& settings, World& world, Train train) {
    const bool first = world.rank() == 0;
    const Watchdog watchdog(world, settings.machine.timeout);
    const auto with_dtype = [&] {
        Settings typed = settings;
        if (!typed.model.dtype) typed.model.dtype = usual_dtype(settings.machine, settings.command, world);
        return typed;
    };
    switch (settings.command) {
        case Command::train:
            return train(settings, world);
        case Command::eval:
            return run_eval(with_dtype(), world);
        case Command::generate:
            return run_generate(with_dtype(), world);
        case Command::check:
            return run_check(settings.kernels, settings.machine, world);
        case Command::microbench:
            return run_microbench(settings.kernels, settings.machine, world);
        case Command::inspect:
            return first ? run_inspect(settings) : void();
        case Command::prepare:
            return first ? run_prepare(settings) : void();
        case Command::export_model:
            return first ? run_export(settings.export_model) : void();
        case Command::plan:
            return run_plan(with_dtype(), world);
        case Command::new_model:
            return first ? run_new(settings.new_model) : void();
    }
}

// Under such a limit, memory and threads run out while the host has plenty.
std::string with_address_limit(const std::string& error) {
    const std::optional<int64_t> limit = address_space_limit();
    const auto mentions = [&](const char* words) { return error.find(words) != error.npos; };
    if (!limit ||
        std::ranges::none_of(std::array{"memory", "alloc", "address space", "a rank has", "unavailable"}, mentions))
        return error;
    return fmt::format("{}\n`ulimit -v` or `-d` limits this process to {} of address space; raise that limit", error,
                       format_bytes(*limit));
}

}  // namespace

int run_program(int argc, char** argv, Train train) {
    // Each image's pixels, and the buffers of any matmul left to oneDNN, come from malloc. These keep the heap from
    // handing them back to the system in between, to be faulted in again.
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
    catch_stop_signal();
    CommandLine line;
    std::exception_ptr mistake;  // which one rank will report for all
    try {
        line = parse_command_line(argc, argv);
    } catch (const std::exception&) {
        mistake = std::current_exception();
    }
    // --help and --version need no other rank, and so work in any job, even where MPI cannot start.
    if (!line.answer.empty()) {
        if (!is_later_rank_of_mpirun()) std::fputs(line.answer.c_str(), stdout);
        return std::fflush(stdout) == 0 ? 0 : 1;
    }
    World world;
    try {
        if (mistake) std::rethrow_exception(mistake);
        run_command(with_recommender_defaults(line.settings), world, train);
        if (std::fflush(stdout) != 0) throw RunError("cannot write to standard output");
    } catch (const std::exception& error) {
        world.fail(exit_status_for(error), with_address_limit(error.what()));
    }
    return 0;
}

}  // namespace titanite
