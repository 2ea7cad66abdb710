#include "kernels/cuda/staging.h"

#include <algorithm>
#include <cstring>

#include "core/arena.h"

namespace titanite::cuda {

Staging::Staging(cudaStream_t stream) : stream_(stream) {
    for (const Part& part : ring_) record(part.read, stream_);
}

void Staging::upload(std::byte* to, const std::byte* from, int64_t bytes) {
    for (int64_t done = 0; done < bytes;) {
        if (filled_ == part_bytes) next_part();
        const int64_t count = std::min(bytes - done, part_bytes - filled_);
        std::byte* pinned = ring_[current_].memory.get() + filled_;
        std::byte* twin = ring_[current_].twin.get() + filled_;
        std::memcpy(pinned, from + done, count);
        check(cudaMemcpyAsync(twin, pinned, count, cudaMemcpyHostToDevice, uploads_.get()), "uploading");
        record(arrived_, uploads_.get());
        wait(stream_, arrived_);
        check(cudaMemcpyAsync(to + done, twin, count, cudaMemcpyDeviceToDevice, stream_), "uploading");
        filled_ += round_up(count, Arena::alignment);
        done += count;
    }
}

void Staging::next_part() {
    record(ring_[current_].read, stream_);
    current_ = (current_ + 1) % ring_.size();
    check(cudaEventSynchronize(ring_[current_].read.get()), "running kernels");
    filled_ = 0;
}

void Staging::download(std::span<const Download> list) {
    std::vector<std::span<std::byte>> targets;  // of what lies end to end in the landing
    int64_t landed = 0;
    const auto deliver = [&] {
        check(cudaStreamSynchronize(stream_), "running kernels");
        const std::byte* next = landing_.get();
        for (const std::span<std::byte> target : std::exchange(targets, {})) {
            std::memcpy(target.data(), next, target.size());
            next += target.size();
        }
        landed = 0;
    };
    for (const auto& [to, from] : list) {
        for (int64_t done = 0; done < from.bytes();) {
            if (landed == part_bytes) deliver();
            const int64_t count = std::min(from.bytes() - done, part_bytes - landed);
            check(
                cudaMemcpyAsync(landing_.get() + landed, from.address() + done, count, cudaMemcpyDeviceToHost, stream_),
                "downloading");
            targets.emplace_back(static_cast<std::byte*>(to) + done, count);
            landed += count;
            done += count;
        }
    }
    deliver();
}

}  // namespace titanite::cuda
