// Faults in kernels. Most run through Gpu and launch(), as the product's kernels do.
#include <cstdlib>
#include <numeric>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "tests/simt/faults/fault.h"

namespace titanite::simt {
namespace {

using namespace cuda;

constexpr int threads = 64;
constexpr int count = 4 * threads;

// Runs one block, which must copy `count` floats. What each kernel does on the way is where its fault lies.
template <auto kernel>
void copy_with(bool planted, const Shape& shape = {1, threads, count * sizeof(float)}) {
    Gpu gpu(0, {});
    gpu.take_memory(1 << 20);
    std::vector<float> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 1.0F);
    const Tensor in = gpu.upload(numbers, count);
    const Tensor out = gpu.empty_like(in);
    launch<kernel>(gpu, shape, out.data<float>(), in.data<float>(), planted);
    if (gpu.download<float>(out) != numbers) throw RunError("wrong answer");
}

template <auto kernel>
bool add_kernel_fault(const std::string& name, const std::string& symptom) {
    return add_fault("kernel: " + name, symptom, [](bool planted) { copy_with<kernel>(planted); });
}

__device__ float4* shared_quads() { return static_cast<float4*>(dynamic_shared()); }
__device__ float4& quad(float* numbers, int index) { return reinterpret_cast<float4*>(numbers)[index]; }

__global__ void plain(float* out, float* in, bool /*planted*/) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) out[i] = in[i];
}

// --- Order

__global__ void missing_barrier(float* out, float* in, bool planted) {
    shared_quads()[threadIdx.x] = quad(in, threadIdx.x);
    if (!planted) __syncthreads();
    quad(out, threadIdx.x ^ 32) = shared_quads()[threadIdx.x ^ 32];
}

__global__ void early_reuse(float* out, float* in, bool planted) {
    shared_quads()[threadIdx.x] = quad(in, threadIdx.x);
    __syncthreads();
    quad(out, threadIdx.x ^ 32) = shared_quads()[threadIdx.x ^ 32];
    if (!planted) __syncthreads();
    shared_quads()[threadIdx.x] = {};
}

__global__ void missing_syncwarp(float* out, float* in, bool planted) {
    shared_quads()[threadIdx.x] = quad(in, threadIdx.x);
    if (!planted) __syncwarp();
    quad(out, threadIdx.x ^ 1) = shared_quads()[threadIdx.x ^ 1];
}

__global__ void missing_copy_wait(float* out, float* in, bool planted) {
    shared_quads()[threadIdx.x] = quad(in, threadIdx.x);  // even the right bytes must not show through
    copy_async(&shared_quads()[threadIdx.x], &quad(in, threadIdx.x), 16);
    commit_copies();
    if (!planted) commit_copies();
    wait_copies<1>();
    __syncthreads();
    quad(out, threadIdx.x) = shared_quads()[threadIdx.x];
}

__global__ void divergent_barrier(float* out, float* in, bool planted) {
    if (threadIdx.x < 32 || !planted) __syncthreads();
    plain(out, in, planted);
    __syncthreads();
}

__global__ void divergent_shuffle(float* out, float* in, bool planted) {
    plain(out, in, planted);
    if (planted && threadIdx.x == 5) return;
    __shfl_xor_sync(~0U, 1.0F, 1);
}

__global__ void mixed_shuffles(float* out, float* in, bool planted) {
    plain(out, in, planted);
    if (planted && threadIdx.x == 5) {
        __shfl_up_sync(~0U, 1.0F, 1);
    } else {
        __shfl_xor_sync(~0U, 1.0F, 1);
    }
}

const bool order[]{
    add_kernel_fault<missing_barrier>("a missing barrier", "wrong answer"),
    add_kernel_fault<early_reuse>("a missing barrier before shared memory is reused", "wrong answer"),
    add_kernel_fault<missing_syncwarp>("a missing __syncwarp", "wrong answer"),
    add_kernel_fault<missing_copy_wait>("a missing wait for cp.async", "wrong answer"),
    add_kernel_fault<divergent_barrier>("a divergent barrier", "a divergent barrier"),
    add_kernel_fault<divergent_shuffle>("a shuffle that a lane never reaches", "only 31 of its warp's 32 lanes"),
    add_kernel_fault<mixed_shuffles>("lanes at different shuffles", "a divergent warp"),
};

// --- Memory

__global__ void global_overrun(float* out, float* in, bool planted) {
    for (int i = threadIdx.x; i < count + (planted ? 1 : 0); i += threads) out[i] = in[i];
}

__global__ void shared_overrun(float* out, float* in, bool planted) {
    plain(out, in, planted);
    shared_quads()[threadIdx.x + (planted ? 1 : 0)] = {};
}

__global__ void misaligned_load(float* out, float* in, bool planted) {
    const float* from = in + 4 * threadIdx.x + (planted && threadIdx.x == 0 ? 2 : 0);
    const float4 loaded = *reinterpret_cast<const float4*>(from);
    quad(out, threadIdx.x) = loaded;
}

__global__ void far_overrun(float* out, float* in, bool planted) { plain(out, in + (planted ? 1 << 18 : 0), planted); }

__global__ void unwritten_shared(float* out, float* in, bool planted) {
    float* sums = static_cast<float*>(dynamic_shared());
    for (int i = threadIdx.x; i < count; i += threads) {
        if (!planted) sums[i] = 0;
        out[i] = sums[i] += in[i];
    }
}

__global__ void unwritten_global(float* out, float* in, bool planted) {
    for (int i = threadIdx.x; i < count; i += threads) out[i] = (planted ? out[i] : 0) + in[i];
}

// The fault adds `shift` floats to the source and `extra` bytes to its size.
template <int shift, int extra>
__global__ void bad_copy(float* out, float* in, bool planted) {
    copy_async(&shared_quads()[threadIdx.x], in + 4 * threadIdx.x + planted * shift, 16 + planted * extra);
    commit_copies();
    wait_copies<0>();
    quad(out, threadIdx.x) = shared_quads()[threadIdx.x];
}

template <int shift>
__global__ void bad_ldmatrix(float* out, float* in, bool planted) {
    plain(out, in, planted);
    uint32_t registers[4];
    load_matrices(registers, static_cast<char*>(dynamic_shared()) + 16 * threadIdx.x + (planted ? shift : 0));
}

const bool memory[]{
    add_kernel_fault<global_overrun>("an overrun of a tensor in the arena", "AddressSanitizer: use-after-poison"),
    add_kernel_fault<shared_overrun>("an overrun of shared memory", "AddressSanitizer: use-after-poison"),
    add_kernel_fault<far_overrun>("an overrun of a cudaMalloc", "illegal address"),
    add_kernel_fault<misaligned_load>("a misaligned 128-bit load", "misaligned address"),
    add_kernel_fault<unwritten_shared>("shared memory read before it is written", "wrong answer"),
    add_kernel_fault<unwritten_global>("global memory read before it is written", "wrong answer"),
    add_kernel_fault<bad_copy<2, 0>>("a misaligned cp.async", "is not aligned to 16 bytes"),
    add_kernel_fault<bad_copy<0, 16>>("a cp.async with too large a source", "a source size of 32"),
    add_kernel_fault<bad_ldmatrix<8>>("a misaligned ldmatrix", "a row of ldmatrix"),
    add_kernel_fault<bad_ldmatrix<16>>("an ldmatrix past shared memory", "is not in shared memory"),
};

// --- Launches

template <int most>
__global__ void __launch_bounds__(most, 2) bounded(float* out, float* in, bool planted) {
    plain(out, in, planted);
}

// One block of `plain`, past launch(), which would mend or hide these faults.
void launch_directly(const std::function<void(cudaLaunchConfig_t&, float*& in)>& change) {
    const Stream stream = make_stream();
    const DeviceMemory device = allocate(count * sizeof(float));
    auto* out = reinterpret_cast<float*>(device.get());
    float* in = out;
    cudaLaunchConfig_t config{.gridDim = 1, .blockDim = threads, .stream = stream.get()};
    change(config, in);
    check(cudaLaunchKernelEx(&config, plain, out, in, false), "launching");
}

const bool launches[]{
    add_fault("kernel: too much shared memory for the architecture", "too much shared memory",
              [](bool planted) {
                  setenv("TITANITE_SIMT_ARCH", planted ? "89" : "80", 1);
                  copy_with<plain>(false, {1, threads, 100 << 10});
              }),
    add_fault("kernel: more than 48 KiB of shared memory without opting in", "too much shared memory",
              [](bool planted) {
                  launch_directly([&](auto& config, auto&) { config.dynamicSmemBytes = (48 << 10) + planted; });
              }),
    add_fault("kernel: too many threads", "a block of 1025 threads",
              [](bool planted) {
                  copy_with<plain>(false, {1, planted ? 1025 : 1024});
              }),
    add_fault("kernel: more threads than its launch bounds", "exceed its __launch_bounds__ of 64",
              [](bool planted) {
                  copy_with<bounded<64>>(false, {1, planted ? 96 : 64});
              }),
    add_fault("kernel: an empty grid", "a grid of 0 blocks",
              [](bool planted) { launch_directly([&](auto& config, auto&) { config.gridDim.x = planted ? 0 : 1; }); }),
    add_fault("kernel: a pointer to the host's memory", "plain: argument 2",
              [](bool planted) {
                  float on_host[count]{};
                  launch_directly([&](auto&, float*& in) { in = planted ? on_host : in; });
              }),
    add_fault("kernel: one broken on purpose", "wrong answer",
              [](bool planted) {
                  setenv("TITANITE_SIMT_BREAK", planted ? "bounded<64>" : "bounded<128>", 1);
                  copy_with<bounded<64>>(false);
              }),
};

}  // namespace
}  // namespace titanite::simt
