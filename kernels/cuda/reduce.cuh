// Sums and maxima across threads. Every thread gets the result, and the order is fixed, so runs repeat bit for bit.
#pragma once

#include "kernels/cuda/vec.cuh"

namespace titanite::cuda {

constexpr unsigned all_lanes = 0xffffffff;

struct Sum {
    template <class T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
    __device__ int64_t operator()(int64_t a, int64_t b) const { return max(a, b); }
};

// Over each team of `lanes` neighbouring lanes, a power of two. Lanes swap values with partners half as far away each
// time, so a warp takes five steps and no memory. The whole warp must call this.
template <class Combine = Sum, class T>
__device__ T warp_reduce(T value, int lanes = warp_size) {
    for (int distance = lanes / 2; distance > 0; distance /= 2)
        value = Combine{}(value, __shfl_xor_sync(all_lanes, value, distance));
    return value;
}

// The team that suits rows of `vecs` vecs.
inline int team_for(int64_t vecs) {
    return static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(vecs, warp_size)));
}

// What block_reduce() needs, at the start of the block's shared memory.
constexpr int reduce_bytes = 32 * sizeof(float);

// The whole block must call this.
template <class Combine = Sum>
__device__ float block_reduce(float value) {
    auto* of_warp = static_cast<float*>(dynamic_shared());
    value = warp_reduce<Combine>(value);
    __syncthreads();  // the last call's values have been read
    if (lane() == 0) of_warp[warp()] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned other = 1; other < blockDim.x / warp_size; other++) value = Combine{}(value, of_warp[other]);
    return value;
}

// For kernels whose blocks each add up some rows into one row of partial sums: enough to fill the GPU once, with the
// sums well inside Gpu::scratch().
inline int64_t summing_blocks(const Gpu& gpu, int64_t pieces, int threads, int64_t sums) {
    const int64_t resident = gpu.facts().multiprocessors * std::min(16, 1024 / threads);
    return std::min({pieces, resident, std::max<int64_t>(1, (8 << 20) / sums)});
}

// Adds up the rows of those partial sums, in one launch and in a fixed order. Their columns go to `first`, and any
// beyond its size to `second`; with `add`, on top of what is there.
void finish_sums(Gpu& gpu, const Tensor& parts, const Tensor& first, const Tensor& second = {}, bool add = true);

constexpr float log2_e = 1.44269504F;

__device__ inline float fast_exp(float x) { return fast_exp2(log2_e * x); }
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + fast_exp(-x)); }

}  // namespace titanite::cuda
