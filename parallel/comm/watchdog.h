// Turns a hang into a report of who waits for whom.
//
// Each rank has a thread that wakes ten times a second. When its rank has been waiting for nearly the whole timeout, it
// asks the other ranks' threads what they see. If no rank has moved in that time, the lowest that waits ends the job.
#pragma once

#include <condition_variable>
#include <thread>

#include "core/stopwatch.h"
#include "parallel/comm/world.h"

namespace titanite {

struct RankState {
    double idle_seconds = 0;  // since it last started a collective
    std::optional<Wait> wait;
};

// Given what each rank has answered, if it has.
std::string describe_hang(const std::vector<std::optional<RankState>>& ranks);

class Watchdog {
public:
    // It does nothing for a lone process. With a timeout of 0, it only looks for the faults that a link reports.
    Watchdog(const World& world, double timeout_seconds);

private:
    void watch(const std::stop_token& stop);
    bool doze(const std::stop_token& stop);  // for one tick; false when it is time to end
    RankState own_state() const;
    std::vector<std::optional<RankState>> ask_everyone(const std::stop_token& stop);

    const World& world_;
    double timeout_;
    int64_t opened_ = 0;
    Stopwatch since_tick_;
    double seconds_ = 0;  // for which the process has run
    double idle_seconds_ = 0;
    std::mutex mutex_;
    std::condition_variable_any alarm_;
    std::jthread thread_;
};

}  // namespace titanite
