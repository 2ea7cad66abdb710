// Copies between the host and the GPU, by way of pinned memory.
//
// A copy from ordinary memory may stall the host until the stream is empty. From pinned memory it only joins the
// stream, but the bytes must then stay as they are until it is done. So uploads go round a ring of pinned parts, and
// the host waits only if it comes back to a part that the GPU has not yet read.
//
// On the kernels' stream, an upload would cross the bus only when its turn came, with the GPU idle. Nor can it go early
// to its tensor, whose memory earlier kernels may still be using. So it goes at once, on a stream of its own, to the
// part's twin on the GPU, and at its turn only a copy within the GPU is left.
#pragma once

#include <array>

#include "kernels/cuda/runtime.h"
#include "kernels/device.h"

namespace titanite::cuda {

class Staging {
public:
    explicit Staging(cudaStream_t stream);

    void upload(std::byte* to, const std::byte* from, int64_t bytes);
    void download(std::span<const Download> list);  // waits once for each 16 MiB

private:
    static constexpr int64_t part_bytes = 16 << 20;

    struct Part {
        PinnedMemory memory = allocate_pinned(part_bytes);
        DeviceMemory twin = allocate(part_bytes);
        Event read = make_event();
    };

    void next_part();

    cudaStream_t stream_;
    Stream uploads_ = make_stream();
    Event arrived_ = make_event();
    std::array<Part, 8> ring_;
    size_t current_ = 0;
    int64_t filled_ = 0;
    PinnedMemory landing_ = allocate_pinned(part_bytes);  // for downloads
};

}  // namespace titanite::cuda
