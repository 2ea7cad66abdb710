// The CUDA runtime's errors as exceptions, and its streams, events and memory as objects that free themselves.
#pragma once

#include <cuda_runtime_api.h>

#include <exception>
#include <memory>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace titanite::cuda {

// `doing` completes "while ...". A kernel's fault shows here at some later call, not at its launch.
void check(cudaError_t status, std::string_view doing);

// Freeing waits for the GPU, which after an error may be waiting for another rank for ever. So then nothing is freed.
template <auto free>
struct Release {
    void operator()(auto* handle) const {
        if (std::uncaught_exceptions() == 0) free(handle);
    }
};

using Stream = std::unique_ptr<CUstream_st, Release<cudaStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, Release<cudaEventDestroy>>;
using DeviceMemory = std::unique_ptr<std::byte, Release<cudaFree>>;
using PinnedMemory = std::unique_ptr<std::byte, Release<cudaFreeHost>>;

// An urgent stream's blocks start before those that are waiting on others.
Stream make_stream(bool urgent = false);
Event make_event(bool timed = false);
DeviceMemory allocate(int64_t bytes);
PinnedMemory allocate_pinned(int64_t bytes);

// Marks all that is on the stream so far.
void record(const Event& event, cudaStream_t stream);
// What is put on the stream from now on waits for that mark. The host does not.
void wait(cudaStream_t stream, const Event& event);

// All the project's kernels; launch.cuh fills this before main().
std::vector<const void*>& all_kernels();

}  // namespace titanite::cuda
