#include "parallel/comm/watchdog.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <unistd.h>

#include <fstream>
#include <numeric>

#include "core/json.h"
#include "parallel/trace/calls.h"

namespace titanite {
namespace {

constexpr std::chrono::duration<double> tick(0.1);
constexpr double longest_tick = 1;       // so that a job that was suspended as a whole does not seem to have hung
constexpr double seconds_to_answer = 3;  // longer than a rank that has failed takes to say so itself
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

// After an abort, mpirun waits to hear from every host. For one that is cut off that takes until TCP gives up. It
// kills the ranks that it can reach within seconds, this one too, so a shell is left behind to end it if it lingers.
void hurry_mpirun() {
    std::string launcher = std::to_string(getppid());
    std::string name;
    std::ifstream("/proc/" + launcher + "/comm") >> name;
    if (name != "mpirun" && name != "mpiexec" && name != "orterun" && name != "prterun") return;
    std::array<std::string, 3> shell{"sh", "-c", R"sh(sleep 6; [ "$(cat /proc/$0/comm)" = $1 ] && kill -KILL $0)sh"};
    const std::array<char*, 6> words{shell[0].data(), shell[1].data(), shell[2].data(), launcher.data(), name.data()};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (const int stream : {0, 1, 2}) posix_spawn_file_actions_addopen(&actions, stream, "/dev/null", O_RDWR, 0);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);  // mpirun kills a rank's whole group
    posix_spawnp(nullptr, "sh", &actions, &attributes, words.data(), environ);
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

// The ranks are asked early enough for the job to end within the timeout, unless that is very short.
void Watchdog::watch(const std::stop_token& stop) {
    constexpr double seconds_to_end = seconds_to_answer + 7;
    const double limit = std::max(timeout_ - seconds_to_end, timeout_ / 2);
    for (double next_look = 0; doze(stop);) {
        if (const std::string fault = world_.open_calls().first_fault(); !fault.empty()) {
            hurry_mpirun();
            world_.abort(1, fmt::format("rank {}: {}", world_.rank(), fault));
        }
        if (timeout_ == 0 || idle_seconds_ < limit || seconds_ < next_look || !own_state().wait) continue;
        const std::vector<std::optional<RankState>> ranks = ask_everyone(stop);
        double least_idle = idle_seconds_;
        int speaker = world_.size();
        for (int rank = 0; rank < world_.size(); rank++) {
            if (!ranks[rank]) continue;
            least_idle = std::min(least_idle, ranks[rank]->idle_seconds);
            if (ranks[rank]->wait) speaker = std::min(speaker, rank);
        }
        const bool all_answer = std::count(ranks.begin(), ranks.end(), std::nullopt) == 0;
        const double allowed = all_answer ? timeout_ : limit;
        if (least_idle >= allowed && speaker == world_.rank() && !stop.stop_requested()) {
            if (!all_answer) hurry_mpirun();
            world_.abort(1, fmt::format("no rank has moved for {:.0f} s: {}\nIf the run is only slow, raise --timeout",
                                        least_idle, describe_hang(ranks)));
        }
        next_look = seconds_ + std::max(limit - least_idle, 1.0);
    }
}

bool Watchdog::doze(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    alarm_.wait_for(lock, stop, tick, [] { return false; });
    const double passed = std::min(std::exchange(since_tick_, {}).seconds(), longest_tick);
    seconds_ += passed;
    const int64_t opened = world_.open_calls().opened();
    idle_seconds_ = std::exchange(opened_, opened) == opened ? idle_seconds_ + passed : 0;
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
    for (const double end = seconds_ + seconds_to_answer; seconds_ < end && !all_have_answered() && doze(stop);) {
        while (const auto answer = world_.collect(World::Topic::answer))
            ranks[answer->rank] = parse_state(answer->text);
    }
    ranks[world_.rank()] = own_state();
    return ranks;
}

}  // namespace titanite
