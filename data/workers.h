// Loops over records and images, shared among threads.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <future>
#include <map>
#include <thread>
#include <vector>

namespace titanite {

// Threads that stay, and take turns from the loops that other threads bring them.
class Workers {
public:
    explicit Workers(int threads);
    ~Workers();  // no loop may be running

    // Calls work(0) to work(count - 1), and waits for them all. An exception reaches the caller.
    // Of the loops that are waiting, the one that is `due` first is served first.
    void for_each(int64_t count, int64_t due, const std::function<void(int64_t)>& work);

private:
    struct Loop;
    void serve();

    std::mutex mutex_;
    std::condition_variable has_work_;
    std::multimap<int64_t, Loop*> loops_;  // that have turns left to give out
    bool closing_ = false;
    std::vector<std::thread> threads_;
};

// Bounds the memory that threads hold at once, however many there are.
class Allowance {
public:
    explicit Allowance(int64_t bytes) : all_(bytes), left_(bytes) {}

    // Waits until there is room for `work`. What needs more than there is runs alone.
    void spend(int64_t bytes, const std::function<void()>& work);

private:
    std::mutex mutex_;
    std::condition_variable returned_;
    int64_t all_;
    int64_t left_;
};

// Returns work(0) to work(count - 1), in order. An exception reaches the caller.
template <class Work>
auto map_on_threads(int64_t count, int64_t threads, const Work& work) {
    std::vector<decltype(work(count))> results(count);
    std::atomic<int64_t> next = 0;
    const auto take_turns = [&] {
        for (int64_t index = next++; index < count; index = next++) results[index] = work(index);
    };
    std::vector<std::future<void>> others;
    for (int64_t thread = 1; thread < std::min(threads, count); thread++)
        others.push_back(std::async(std::launch::async, take_turns));
    take_turns();
    for (std::future<void>& other : others) other.get();
    return results;
}

}  // namespace titanite
