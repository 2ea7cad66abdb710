// A loop over records, shared among threads.
#pragma once

#include <atomic>
#include <future>
#include <vector>

namespace titanite {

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
