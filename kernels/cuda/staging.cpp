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
        std::memcpy(pinned, from + done, count);
        check(cudaMemcpyAsync(to + done, pinned, count, cudaMemcpyHostToDevice, stream_), "uploading");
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

void Staging::download(std::byte* to, const std::byte* from, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += part_bytes) {
        const int64_t count = std::min(bytes - done, part_bytes);
        check(cudaMemcpyAsync(landing_.get(), from + done, count, cudaMemcpyDeviceToHost, stream_), "downloading");
        check(cudaStreamSynchronize(stream_), "running kernels");
        std::memcpy(to + done, landing_.get(), count);
    }
}

}  // namespace titanite::cuda
