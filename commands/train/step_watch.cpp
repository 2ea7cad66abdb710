#include "commands/train/step_watch.h"

#include <numeric>

#include "commands/setup/placement.h"
#include "core/log.h"
#include "core/text.h"

namespace titanite {

std::vector<int> watched_ranks(const WatchSettings& settings, int ranks) {
    std::vector<int> list(ranks);
    std::iota(list.begin(), list.end(), 0);
    if (settings.graph_ranks.empty()) return list;
    if (settings.graph.empty() && !settings.log_collectives)
        throw InputError("--graph-ranks chooses the ranks for --graph DIR or --log-collectives; add one of those");
    try {
        list = parse_ranks(settings.graph_ranks, ranks);
    } catch (const InputError& error) {
        throw InputError("--graph-ranks {:.200}: {}", settings.graph_ranks, error.what());
    }
    std::sort(list.begin(), list.end());
    return list;
}

StepWatch::StepWatch(const WatchSettings& settings, Machine& machine, World& world)
    : settings_(settings),
      machine_(machine),
      world_(world),
      ranks_(watched_ranks(settings, world.size())),
      is_watched_(std::binary_search(ranks_.begin(), ranks_.end(), world.rank())),
      log_(machine.mesh, machine.transport) {
    if (settings.graph_step && settings.graph.empty())
        throw InputError("--graph-step chooses the step for --graph DIR; add that");
    if (settings.profile) profile_.emplace(*machine.device);
    if (!settings.log_collectives || !is_watched_) return;
    logging_.emplace(*machine.device, log_);
    world.listener = [rank = world.rank()](const char* function, int64_t bytes) {
        log::end_progress();
        fmt::print(stderr, "rank {}: on the host: {}({} bytes)\n", rank, function, bytes);
    };
}

void StepWatch::start_run(int64_t step, int64_t last) {
    if (settings_.graph.empty()) return;
    graph_step_ = settings_.graph_step.value_or(step);
    if (settings_.graph_step > last)
        throw InputError("--graph-step {} is beyond the run's {}", graph_step_, count_of(last, "step"));
    if (graph_step_ < step || graph_step_ > last) {
        log::warning("the step for --graph has been taken already, so no graph is written");
    } else if (world_.rank() == 0) {
        files_.emplace(settings_.graph);
    }
}

void StepWatch::before_step(int64_t step) {
    if (profile_) profile_->before_step();
    if (step != graph_step_) return;
    machine_.device->synchronize();
    world_.barrier();  // so that the ranks' clocks start together
    if (is_watched_) recording_.emplace(machine_.mesh);
}

void StepWatch::after_step(int64_t step) {
    if (profile_) profile_->after_step();
    if (step != graph_step_) return;
    std::string mine = recording_ ? serialize(recording_->recorder.finish(recording_->timer.finish(), true)) : "";
    recording_.reset();
    const std::vector<size_t> sizes = world_.all_gather_values(mine.size());
    const auto parcel = [](int rank, std::string& text) {
        return World::Parcel{rank, std::as_writable_bytes(std::span(text))};
    };
    if (is_watched_ && !files_) world_.start({parcel(0, mine)}, {})->wait();
    if (!files_) return;
    // A graph that cannot be written is no reason to lose the run, and the other ranks still send theirs.
    std::string failure;
    const auto attempt = [&](const auto& write) {
        try {
            if (failure.empty()) write();
        } catch (const RunError& error) {
            failure = error.what();
        }
    };
    for (const int rank : ranks_) {
        std::string theirs(rank == 0 ? 0 : sizes[rank], '\0');
        if (rank != 0) world_.start({}, {parcel(rank, theirs)})->wait();
        attempt([&] { files_->add(deserialize_graph(rank == 0 ? mine : theirs)); });
    }
    attempt([&] { files_->finish(); });
    if (!failure.empty()) return log::warning("the run goes on without its graph: " + failure);
    log::note(fmt::format("the graph of step {} is in {}", step, settings_.graph));
}

void StepWatch::finish_run(DType dtype) const {
    if (!profile_) return;
    world_.barrier();
    const std::string report = profile_->report(dtype);
    if (world_.rank() == 0) fmt::print("{}", report);
}

}  // namespace titanite
