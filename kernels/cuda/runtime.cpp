#include "kernels/cuda/runtime.h"

#include "core/text.h"

namespace titanite::cuda {

void check(cudaError_t status, std::string_view doing) {
    if (status == cudaSuccess) return;
    throw RunError("CUDA failed while {}: {} ({}){}", doing, cudaGetErrorString(status), cudaGetErrorName(status),
                   status == cudaErrorMemoryAllocation ? ". A lower --max-memory leaves NVIDIA's libraries more" : "");
}

// Non-blocking, since other streams would wait for the default stream and it for them.
Stream make_stream(bool urgent) {
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "making a stream");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? highest : lowest), "making a stream");
    return Stream(stream);
}

Event make_event(bool timed) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming), "making an event");
    return Event(event);
}

DeviceMemory allocate(int64_t bytes) {
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
        throw RunError(
            "out of GPU memory: {} could not be allocated. End what else uses the GPU, or lower --max-memory",
            format_bytes(bytes));
    }
    check(status, "allocating memory");
    return DeviceMemory(static_cast<std::byte*>(memory));
}

PinnedMemory allocate_pinned(int64_t bytes) {
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault), "pinning host memory");
    return PinnedMemory(static_cast<std::byte*>(memory));
}

void record(const Event& event, cudaStream_t stream) {
    check(cudaEventRecord(event.get(), stream), "recording an event");
}

void wait(cudaStream_t stream, const Event& event) {
    check(cudaStreamWaitEvent(stream, event.get(), cudaEventWaitDefault), "making a stream wait");
}

std::vector<const void*>& all_kernels() {
    static std::vector<const void*> kernels;
    return kernels;
}

}  // namespace titanite::cuda
