// Memory bandwidth limits both passes: the update moves 30 bytes for each parameter.
#include <cmath>

#include "kernels/adamw.h"
#include "kernels/cuda/reduce.cuh"

namespace titanite {
namespace {

using namespace cuda;

// out[block] = the sum of the squares of the vecs that the block's threads meet as the grid strides over x.
template <int n>
__global__ void sum_squares_kernel(float* out, const float* x, int64_t size) {
    Vec<n> sums;
#pragma unroll 4
    for (int64_t i = thread_index() * n; i < size; i += static_cast<int64_t>(gridDim.x) * blockDim.x * n) {
        const Vec<n> values = load<n>(x + i);
        for (int j = 0; j < n; j++) sums[j] += values[j] * values[j];
    }
    for (int j = 1; j < n; j++) sums[0] += sums[j];
    const float total = block_reduce(sums[0]);
    if (threadIdx.x == 0) out[blockIdx.x] = total;
}

// One thread does it all, since there is only a number for each of the model's buffers.
__global__ void clip_factor_kernel(float* out, const float* squares, int64_t parts, double limit) {
    double sum = 0;
    for (int64_t i = 0; i < parts; i++) sum += squares[i];
    const double norm = std::sqrt(sum);
    const double factor = limit > 0 ? std::fmin(1.0, limit / (norm + 1e-6)) : 1;
    *out = std::isfinite(norm + squares[parts]) ? static_cast<float>(factor) : NAN;
}

// A thread owns one vec of parameters.
template <int n>
__global__ void adamw_kernel(float* master, float* m, float* v, const float* gradient, Bf16* rounded, int64_t size,
                             const float* clip, AdamCoefficients c) {
    const int64_t first = thread_index() * n;
    if (first >= size) return;
    const Vec<n> raw = load<n>(gradient + first);
    Vec<n> weight = load<n>(master + first);
    Vec<n> mean = load<n>(m + first);
    Vec<n> square = load<n>(v + first);
    const float factor = *clip;
    if (std::isnan(factor)) return;
    for (int i = 0; i < n; i++) {
        const float g = factor * raw[i];
        mean[i] += c.one_minus_beta1 * (g - mean[i]);
        square[i] += c.one_minus_beta2 * (g * g - square[i]);
        weight[i] = c.decay * weight[i] - c.step_size * mean[i] / (c.correction * sqrtf(square[i]) + c.eps);
    }
    store(master + first, weight);
    store(m + first, mean);
    store(v + first, square);
    if (rounded != nullptr) store(rounded + first, weight);
}

}  // namespace

void SumSquares::cuda(Gpu& gpu) const {
    with_vecs<float>(x.size(), reads(x), [&]<int n>(Vecs<float, n>) {
        const int threads = threads_for(x.size() / n);
        const int64_t blocks = summing_blocks(gpu, x.size() / n / threads + 1, threads, 1);
        const Tensor sums = gpu.scratch(DType::fp32, blocks);
        launch<sum_squares_kernel<n>>(gpu, {blocks, threads, reduce_bytes}, sums.data<float>(), x.data<float>(),
                                      x.size());
        finish_sums(gpu, sums, out, {}, false);
    });
}

void ClipFactor::cuda(Gpu& gpu) const {
    launch<clip_factor_kernel>(gpu, {1, 1}, out.data<float>(), squares.data<float>(), squares.size() - 1, limit);
}

void AdamW::cuda(Gpu& gpu) const {
    with_vecs<float>(master.size(), reads(master, m, v, gradient, rounded), [&]<int n>(Vecs<float, n>) {
        launch<adamw_kernel<n>>(gpu, one_thread_each(master.size() / n), master.data<float>(), m.data<float>(),
                                v.data<float>(), gradient.data<float>(), rounded.data<Bf16>(), master.size(),
                                clip.data<float>(), coefficients);
    });
}

}  // namespace titanite
