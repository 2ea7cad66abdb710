#include "parallel/comm/watchdog.h"

#include <fmt/format.h>

#include <numeric>

#include "core/json.h"
#include "parallel/trace/calls.h"

namespace titanite {
namespace {

// Time is counted in ticks, not by the clock, so that a job that was suspended as a whole does not seem to have hung.
constexpr std::chrono::duration<double> tick(0.1);
constexpr int ticks_to_answer = 30;  // longer than a rank that has failed takes to say so itself
constexpr size_t most_listed = 8;

std::string serialize(const RankState& state) {
    if (!state.wait) return Json::array({state.idle_seconds}).dump();
    return Json::array({state.idle_seconds, state.wait->collective, state.wait->group, state.wait->awaited}).dump();
}

RankState parse_state(const std::string& text) {
    const Json fields = Json::parse(text);
    if (fields.size() == 1) return {fields[0]};
    return {fields[0], Wait{fields[1], fields[2], fields[3]}};
}

// "rank 3", "ranks 0-3,8"
std::string name_ranks(const std::vector<int>& ranks) {
    return (ranks.size() == 1 ? "rank " : "ranks ") + list_ranks(ranks);
}

}  // namespace

// A rank that waits is not the cause, unless all do. So the report starts from those that do not.
std::string describe_hang(const std::vector<std::optional<RankState>>& ranks) {
    std::vector<int> all(ranks.size());
    std::iota(all.begin(), all.end(), 0);
    const auto waits = [&](int rank) { return ranks[rank] && ranks[rank]->wait; };
    const auto describe = [&](int rank, const std::vector<int>& awaited) {
        const Wait& wait = *ranks[rank]->wait;
        return fmt::format("rank {} is in {} with the group of {}, waiting for {}", rank, wait.collective,
                           name_ranks(wait.group.empty() ? all : wait.group), name_ranks(awaited));
    };
    for (const bool answers : {false, true}) {
        for (const int rank : all) {
            if (!waits(rank)) continue;
            std::vector<int> causes = ranks[rank]->wait->awaited;
            std::erase_if(causes, [&](int other) { return waits(other) || ranks[other].has_value() != answers; });
            if (causes.empty()) continue;
            return describe(rank, causes) +
                   (answers ? ", alive but in no collective: slow, or stuck on its device or on a file"
                            : ", from which there is no answer: stopped, or cut off from the network");
        }
    }
    std::string report = "the ranks wait for each other, or for a device or a link that has stalled:";
    size_t listed = 0;
    for (const int rank : all) {
        if (waits(rank) && listed++ < most_listed) report += "\n  " + describe(rank, ranks[rank]->wait->awaited);
    }
    return report;
}

Watchdog::Watchdog(const World& world, double timeout_seconds) : world_(world), timeout_(timeout_seconds) {
    if (world.size() > 1) thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void Watchdog::watch(const std::stop_token& stop) {
    for (double patience = 0; doze(stop);) {
        if (const std::string fault = world_.open_calls().first_fault(); !fault.empty())
            world_.abort(1, fmt::format("rank {}: {}", world_.rank(), fault));
        patience -= tick.count();
        if (timeout_ == 0 || idle_seconds_ < timeout_ || patience > 0 || !own_state().wait) continue;
        const std::vector<std::optional<RankState>> ranks = ask_everyone(stop);
        double least_idle = idle_seconds_;
        int speaker = world_.size();
        for (int rank = 0; rank < world_.size(); rank++) {
            if (!ranks[rank]) continue;
            least_idle = std::min(least_idle, ranks[rank]->idle_seconds);
            if (ranks[rank]->wait) speaker = std::min(speaker, rank);
        }
        if (least_idle >= timeout_ && speaker == world_.rank() && !stop.stop_requested()) {
            world_.abort(1, fmt::format("no rank has moved for {:g} s: {}\nIf the run is only slow, raise --timeout",
                                        timeout_, describe_hang(ranks)));
        }
        patience = least_idle < timeout_ ? timeout_ - least_idle : 1;
    }
}

bool Watchdog::doze(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    alarm_.wait_for(lock, stop, tick, [] { return false; });
    const int64_t opened = world_.open_calls().opened();
    idle_seconds_ = std::exchange(opened_, opened) == opened ? idle_seconds_ + tick.count() : 0;
    while (const auto question = world_.collect(World::Topic::question))
        world_.post(question->rank, World::Topic::answer, serialize(own_state()));
    return !stop.stop_requested();
}

RankState Watchdog::own_state() const { return {idle_seconds_, world_.open_calls().first_wait()}; }

std::vector<std::optional<RankState>> Watchdog::ask_everyone(const std::stop_token& stop) {
    while (world_.collect(World::Topic::answer)) continue;  // too late for an earlier question
    for (int rank = 0; rank < world_.size(); rank++) {
        if (rank != world_.rank()) world_.post(rank, World::Topic::question, "");
    }
    std::vector<std::optional<RankState>> ranks(world_.size());
    const auto all_have_answered = [&] { return std::count(ranks.begin(), ranks.end(), std::nullopt) == 1; };
    for (int ticks = 0; ticks < ticks_to_answer && !all_have_answered() && doze(stop); ticks++) {
        while (const auto answer = world_.collect(World::Topic::answer))
            ranks[answer->rank] = parse_state(answer->text);
    }
    ranks[world_.rank()] = own_state();
    return ranks;
}

}  // namespace titanite
