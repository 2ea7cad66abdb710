// What the emulator offers to the stand-ins for NVIDIA's libraries.
#pragma once

#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <string>

namespace titanite::simt {

constexpr int fault_status = 70;

// Prints "simt: MESSAGE" and ends the process with fault_status. A misuse is never an error code that could be ignored.
[[noreturn]] void reject(const std::string& message);

template <class... Args>
void require(bool holds, fmt::format_string<Args...> text, Args&&... args) {
    if (!holds) reject(fmt::format(text, std::forward<Args>(args)...));
}

// Puts work on a stream. It runs as late as the stream's order and its events allow, and only it can touch device
// memory.
void enqueue(cudaStream_t stream, std::string name, std::function<void()> work);

// Work in one chain also runs in the order in which it was enqueued, whatever its streams.
void enqueue_in_chain(const void* chain, cudaStream_t stream, std::string name, std::function<void()> work);

// For a call that may wait for the whole GPU. It is rejected unless the host has seen all chained work end.
void require_no_pending_chain(const std::string& call);

// Rejects a range that does not lie inside one cudaMalloc, or does not start on a multiple of `alignment`.
void require_device_memory(const void* pointer, int64_t bytes, int64_t alignment, const std::string& what);

// Takes memory of the current GPU for a library, or gives it back if `bytes` is negative. False if there is not enough.
// `bytes` are those on a GPU of 80 GiB; a smaller or larger one is charged in proportion.
bool charge_memory(int64_t bytes);

// Of the GPU that cudaSetDevice chose.
int current_device();
int architecture();  // 90 for sm_90

}  // namespace titanite::simt
