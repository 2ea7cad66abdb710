// The calls in which this rank may be waiting for others. Whoever waits enters them here, and the watchdog reads them.
#pragma once

#include <algorithm>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace titanite {

struct CallName {
    const char* collective;
    const std::vector<int>* group = nullptr;  // its members' ranks; null for all
};

struct Wait {
    std::string collective;
    std::vector<int> group;  // empty for all
    std::vector<int> awaited;
};

// Threads can share it.
class OpenCalls {
    // The ranks whose part is not known to be done; none once the call is. The watchdog's thread asks.
    using Awaited = std::function<std::vector<int>()>;
    using List = std::list<std::pair<CallName, Awaited>>;
    using Alarms = std::list<std::function<std::string()>>;

public:
    // The call is open while this lives.
    class Entry {
    public:
        Entry(OpenCalls& calls, CallName name, Awaited awaited) : calls_(calls) {
            const std::lock_guard lock(calls_.mutex_);
            calls_.opened_++;
            place_ = calls_.list_.emplace(calls_.list_.end(), name, std::move(awaited));
        }
        Entry(const Entry&) = delete;
        ~Entry() {
            const std::lock_guard lock(calls_.mutex_);
            calls_.list_.erase(place_);
        }

    private:
        OpenCalls& calls_;
        List::iterator place_;
    };

    // For a library that reports faults only when asked. While this lives, the watchdog asks `find`, which gives a
    // message or nothing.
    class Alarm {
    public:
        Alarm(OpenCalls& calls, std::function<std::string()> find) : calls_(calls) {
            const std::lock_guard lock(calls_.mutex_);
            place_ = calls_.alarms_.insert(calls_.alarms_.end(), std::move(find));
        }
        Alarm(const Alarm&) = delete;
        ~Alarm() {
            const std::lock_guard lock(calls_.mutex_);
            calls_.alarms_.erase(place_);
        }

    private:
        OpenCalls& calls_;
        Alarms::iterator place_;
    };

    std::string first_fault() {
        const std::lock_guard lock(mutex_);
        for (const auto& find : alarms_) {
            if (std::string fault = find(); !fault.empty()) return fault;
        }
        return "";
    }

    // How many there have been: a rank that opens calls is moving.
    int64_t opened() {
        const std::lock_guard lock(mutex_);
        return opened_;
    }

    // The oldest that is not done.
    std::optional<Wait> first_wait() {
        const std::lock_guard lock(mutex_);
        for (const auto& [name, awaited] : list_) {
            Wait wait{name.collective, name.group != nullptr ? *name.group : std::vector<int>(), awaited()};
            std::sort(wait.awaited.begin(), wait.awaited.end());
            wait.awaited.erase(std::unique(wait.awaited.begin(), wait.awaited.end()), wait.awaited.end());
            if (!wait.awaited.empty()) return wait;
        }
        return std::nullopt;
    }

private:
    std::mutex mutex_;
    List list_;
    Alarms alarms_;
    int64_t opened_ = 0;
};

}  // namespace titanite
