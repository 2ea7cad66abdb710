// Copies between the host and the GPU, by way of pinned memory.
//
// A copy from ordinary memory may stall the host until the stream is empty. From pinned memory it only joins the
// stream, but the bytes must then stay as they are until it is done. So uploads go round a ring of pinned parts, and
// the host waits only if it comes back to a part that the GPU has not yet read.
#pragma once

#include <array>

#include "kernels/cuda/runtime.h"

namespace titanite::cuda {

class Staging {
public:
    explicit Staging(cudaStream_t stream);

    void upload(std::byte* to, const std::byte* from, int64_t bytes);
    void download(std::byte* to, const std::byte* from, int64_t bytes);

private:
    static constexpr int64_t part_bytes = 16 << 20;

    struct Part {
        PinnedMemory memory = allocate_pinned(part_bytes);
        Event read = make_event();
    };

    void next_part();

    cudaStream_t stream_;
    std::array<Part, 8> ring_;
    size_t current_ = 0;
    int64_t filled_ = 0;
    PinnedMemory landing_ = allocate_pinned(part_bytes);  // for downloads
};

}  // namespace titanite::cuda
