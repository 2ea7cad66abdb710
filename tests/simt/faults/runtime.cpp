// Faults in the use of the CUDA runtime.
#include "kernels/cuda/runtime.h"

#include <cuda_runtime.h>

#include <cstdlib>

#include "tests/simt/faults/fault.h"
#include "tests/simt/simt.h"

namespace titanite::simt {
namespace {

using namespace cuda;

constexpr int64_t bytes = 256;

// Two streams, and a little memory on each side.
struct Bench {
    Stream first = make_stream();
    Stream second = make_stream();
    Event event = make_event();
    DeviceMemory device = allocate(bytes);
    PinnedMemory pinned = allocate_pinned(bytes);

    void set(int value, const Stream& stream) const { cudaMemsetAsync(device.get(), value, bytes, stream.get()); }
    void download(const Stream& stream) const {
        cudaMemcpyAsync(pinned.get(), device.get(), bytes, cudaMemcpyDeviceToHost, stream.get());
    }
    void follow(const Stream& later, const Stream& earlier) const {
        record(event, earlier.get());
        wait(later.get(), event);
    }
    void expect(int value) const {
        if (*pinned != static_cast<std::byte>(value)) throw RunError("wrong answer");
    }
    void expect_after(const Stream& stream, int value) const {
        cudaStreamSynchronize(stream.get());
        expect(value);
    }

    // Starts something like a collective, and waits for it unless the fault is planted.
    void collective(bool planted) const {
        enqueue_in_chain(this, second.get(), "collective", [] {});
        cudaStreamSynchronize(planted ? first.get() : second.get());
    }
};

bool add(const std::string& name, const std::string& symptom, void (*body)(Bench&, bool planted)) {
    return add_fault("runtime: " + name, symptom, [body](bool planted) {
        setenv("TITANITE_SIMT_STREAMS", "late", 1);
        Bench bench;
        body(bench, planted);
    });
}

// --- Order

void missing_wait(Bench& b, bool planted) {
    b.set(1, b.first);
    if (!planted) b.follow(b.second, b.first);
    b.download(b.second);
    b.expect_after(b.second, 1);
}

// Here the host needs both streams, so each round goes wrong only by the toss of a coin.
void early_overwrite(Bench& b, bool planted) {
    for (int round = 0; round < 64; round++) {
        b.set(1, b.first);
        cudaStreamSynchronize(b.first.get());
        b.download(b.first);
        if (!planted) b.follow(b.second, b.first);
        b.set(2, b.second);
        b.follow(b.first, b.second);
        b.expect_after(b.first, 1);
    }
}

void early_record(Bench& b, bool planted) {
    if (planted) record(b.event, b.first.get());
    b.set(1, b.first);
    if (!planted) record(b.event, b.first.get());
    wait(b.second.get(), b.event);
    record(b.event, b.first.get());  // too late for that wait
    b.download(b.second);
    b.expect_after(b.second, 1);
}

void early_read(Bench& b, bool planted) {
    b.set(1, b.first);
    b.download(b.first);
    while (cudaStreamQuery(b.first.get()) == cudaErrorNotReady && !planted) continue;
    b.expect(1);
}

void early_reuse(Bench& b, bool planted) {
    *b.pinned = std::byte{1};
    cudaMemcpyAsync(b.device.get(), b.pinned.get(), bytes, cudaMemcpyHostToDevice, b.first.get());
    record(b.event, b.first.get());
    if (!planted) cudaEventSynchronize(b.event.get());
    *b.pinned = std::byte{2};
    b.download(b.first);
    b.expect_after(b.first, 1);
}

void separate_chains(Bench& b, bool planted) {
    enqueue_in_chain(&b.first, b.first.get(), "write", [&] { *b.device = std::byte{1}; });
    enqueue_in_chain(planted ? &b.second : &b.first, b.second.get(), "read", [&] { *b.pinned = *b.device; });
    b.expect_after(b.second, 1);
}

void unrecorded_event(Bench& b, bool planted) {
    if (!planted) record(b.event, b.first.get());
    wait(b.second.get(), b.event);
}

void timing(Bench& b, bool timed, bool waited) {
    const Event event = make_event(timed);
    record(event, b.first.get());
    if (waited) cudaEventSynchronize(event.get());
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, event.get(), event.get()), "timing");
}

const bool order[]{
    add("a missing stream wait", "wrong answer", missing_wait),
    add("a buffer overwritten while another stream reads it", "wrong answer", early_overwrite),
    add("an event recorded too early", "wrong answer", early_record),
    add("a download read before it is done", "wrong answer", early_read),
    add("pinned memory reused before its upload", "wrong answer", early_reuse),
    add("order assumed between two chains", "wrong answer", separate_chains),
    add("a wait for an event never recorded", "never recorded", unrecorded_event),
    add("timing with an untimed event", "cudaEventDisableTiming", [](Bench& b, bool bad) { timing(b, !bad, true); }),
    add("timing before the work is done", "cudaErrorNotReady", [](Bench& b, bool bad) { timing(b, true, !bad); }),
};

// --- Streams and handles

void legacy_stream(Bench& b, bool planted) {
    cudaMemsetAsync(b.device.get(), 0, bytes, planted ? nullptr : b.first.get());
}

void blocking_stream(Bench& /*b*/, bool planted) {
    cudaStream_t stream = nullptr;
    cudaStreamCreateWithFlags(&stream, planted ? cudaStreamDefault : cudaStreamNonBlocking);
}

void plain_copy(Bench& b, bool planted) {
    if (planted) cudaMemcpy(b.pinned.get(), b.device.get(), bytes, cudaMemcpyDeviceToHost);
    b.download(b.first);
}

void plain_set(Bench& b, bool planted) {
    if (planted) cudaMemset(b.device.get(), 0, bytes);
    b.set(0, b.first);
}

void destroyed_stream(Bench& b, bool planted) {
    cudaStream_t stream = b.first.get();
    if (planted) b.first.reset();
    record(b.event, stream);
}

void destroyed_event(Bench& b, bool planted) {
    cudaEvent_t event = b.event.get();
    if (planted) b.event.reset();
    cudaEventRecord(event, b.first.get());
}

const bool handles[]{
    add("the legacy stream", "legacy stream 0", legacy_stream),
    add("a blocking stream", "Use cudaStreamNonBlocking", blocking_stream),
    add("a plain cudaMemcpy", "Use cudaMemcpyAsync", plain_copy),
    add("a plain cudaMemset", "Use cudaMemsetAsync", plain_set),
    add("a destroyed stream", "destroyed stream", destroyed_stream),
    add("a destroyed event", "destroyed event", destroyed_event),
};

// --- Memory

void host_reads(Bench& b, bool planted) {
    b.set(1, b.first);
    b.download(b.first);
    cudaStreamSynchronize(b.first.get());
    if (planted) *b.pinned = *b.device;
    b.expect(1);
}

void host_writes(Bench& b, bool planted) { *(planted ? b.device.get() : b.pinned.get()) = std::byte{1}; }

void pageable_copy(Bench& b, bool planted) {
    std::byte pageable[bytes]{};
    cudaMemcpyAsync(b.device.get(), planted ? pageable : b.pinned.get(), bytes, cudaMemcpyHostToDevice, b.first.get());
}

void wrong_direction(Bench& b, bool planted) {
    const cudaMemcpyKind kind = planted ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice;
    cudaMemcpyAsync(b.device.get(), b.pinned.get(), bytes, kind, b.first.get());
}

void overlapping_copy(Bench& b, bool planted) {
    cudaMemcpyAsync(b.device.get(), b.device.get() + 8, planted ? 9 : 8, cudaMemcpyDeviceToDevice, b.first.get());
}

// The last byte of the last row must be set and found.
void rows(Bench& b, size_t pitch, size_t width) {
    cudaMemset2DAsync(b.device.get() + 56, pitch, 1, width, 4, b.first.get());
    cudaMemcpy2DAsync(b.pinned.get(), 8, b.device.get() + 56, pitch, 8, 4, cudaMemcpyDeviceToHost, b.first.get());
    cudaStreamSynchronize(b.first.get());
    *b.pinned = b.pinned.get()[31];
    b.expect(1);
}

void freed_memory(Bench& b, bool planted) {
    std::byte* memory = b.device.get();
    if (planted) b.device.reset();
    cudaMemsetAsync(memory, 0, bytes, b.first.get());
}

void double_free(Bench& b, bool planted) { cudaFree(planted ? b.device.get() : b.device.release()); }

void too_much_memory(Bench& /*b*/, bool planted) {
    size_t free = 0;
    size_t total = 0;
    cudaMemGetInfo(&free, &total);
    allocate(static_cast<int64_t>(planted ? total : free));
}

const bool memory[]{
    add("the host reads device memory", "the host touched device memory", host_reads),
    add("the host writes device memory", "the host touched device memory", host_writes),
    add("a copy from pageable memory", "the source is pageable", pageable_copy),
    add("a copy in the wrong direction", "wrong direction", wrong_direction),
    add("a copy onto itself", "overlap", overlapping_copy),
    add("rows past the end of a cudaMalloc", "past the end", [](Bench& b, bool bad) { rows(b, bad ? 65 : 64, 8); }),
    add("rows wider than their pitch", "wider than", [](Bench& b, bool bad) { rows(b, 8, bad ? 9 : 8); }),
    add("freed memory", "is not device memory", freed_memory),
    add("memory freed twice", "already free", double_free),
    add("more memory than there is", "out of GPU memory", too_much_memory),
};

// --- Waiting for the whole GPU while a collective waits for another rank

void nothing() {}

void first_launch(Bench& b, bool planted) {
    cudaFuncAttributes attributes{};
    if (!planted) cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(nothing));
    b.collective(true);
    const cudaLaunchConfig_t config{.gridDim = 1, .blockDim = 1, .stream = b.first.get()};
    cudaLaunchKernelEx(&config, nothing);
    cudaDeviceSynchronize();
}

template <auto call>
void beside_collective(Bench& b, bool planted) {
    b.collective(planted);
    call(b);
}

void take_device(Bench& /*b*/) { allocate(bytes); }
void take_pinned(Bench& /*b*/) { allocate_pinned(bytes); }
void free_device(Bench& b) { b.device.reset(); }
void free_pinned(Bench& b) { b.pinned.reset(); }

const bool hidden[]{
    add("cudaMalloc beside a collective", "cudaMalloc is a hidden", beside_collective<take_device>),
    add("cudaHostAlloc beside a collective", "cudaHostAlloc is a hidden", beside_collective<take_pinned>),
    add("cudaFree beside a collective", "cudaFree is a hidden", beside_collective<free_device>),
    add("cudaFreeHost beside a collective", "cudaFreeHost is a hidden", beside_collective<free_pinned>),
    add("a kernel's first launch beside a collective", "Loading nothing at its first use is a hidden", first_launch),
};

const bool misspelt = add_fault("runtime: a misspelt setting", "TITANITE_SIMT_MEMORY is", [](bool planted) {
    setenv("TITANITE_SIMT_MEMORY", planted ? "1GB" : "1G", 1);
    allocate(1 << 30);
});

}  // namespace
}  // namespace titanite::simt
