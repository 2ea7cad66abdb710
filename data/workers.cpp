#include "data/workers.h"

#include <algorithm>

#include "core/busy_workers.h"

namespace titanite {

struct Workers::Loop {
    const std::function<void(int64_t)>& work;
    int64_t count;
    int64_t begun = 0;
    int64_t done = 0;
    std::exception_ptr error;
    std::condition_variable finished;
};

Workers::Workers(int threads) {
    for (int thread = 0; thread < threads; thread++) threads_.emplace_back([this] { serve(); });
}

Workers::~Workers() {
    {
        const std::lock_guard lock(mutex_);
        closing_ = true;
    }
    has_work_.notify_all();
    for (std::thread& thread : threads_) thread.join();
}

void Workers::for_each(int64_t count, int64_t due, const std::function<void(int64_t)>& work) {
    if (count == 0) return;
    Loop loop{work, count};
    std::unique_lock lock(mutex_);
    loops_.emplace(due, &loop);
    has_work_.notify_one();
    loop.finished.wait(lock, [&] { return loop.done == count; });
    if (loop.error) std::rethrow_exception(loop.error);
}

void Workers::serve() {
    std::unique_lock lock(mutex_);
    while (true) {
        has_work_.wait(lock, [&] { return closing_ || !loops_.empty(); });
        if (closing_) return;
        Loop& loop = *loops_.begin()->second;
        const int64_t turn = loop.begun++;
        if (loop.begun == loop.count) loops_.erase(loops_.begin());
        if (!loops_.empty()) has_work_.notify_one();  // one at a time, so a short loop does not wake them all
        lock.unlock();
        std::exception_ptr error;
        busy_workers++;
        try {
            loop.work(turn);
        } catch (...) {
            error = std::current_exception();
        }
        busy_workers--;
        lock.lock();
        if (error) loop.error = error;
        if (++loop.done == loop.count) loop.finished.notify_one();
    }
}

void Allowance::spend(int64_t bytes, const std::function<void()>& work) {
    bytes = std::min(bytes, all_);
    std::unique_lock lock(mutex_);
    returned_.wait(lock, [&] { return left_ >= bytes; });
    left_ -= bytes;
    lock.unlock();
    const auto give_back = [&] {
        lock.lock();
        left_ += bytes;
        returned_.notify_all();
    };
    try {
        work();
    } catch (...) {
        give_back();
        throw;
    }
    give_back();
}

}  // namespace titanite
