// A thread owns one vec, whose codes lie in one word and share a scale. Writing the result is the limit.
#include <numeric>

#include "kernels/cuda/vec.cuh"
#include "kernels/nf4.h"

namespace titanite {
namespace {

using namespace cuda;

// One line of the cache serves a whole warp, where constant memory would serve one level at a time.
__device__ const Nf4Levels levels = nf4_levels;

template <class T, int n>
__global__ void dequantize_kernel(Matrix<T> out, Matrix<const int32_t> codes, Matrix<const float> scales, int64_t first,
                                  int64_t stride) {
    const auto [row, column] = my_vec<n>(out.columns);
    if (row >= out.rows) return;
    const int64_t i = first + row * stride + column;
    const int64_t place = i % nf4_block;
    const int32_t word = codes[i / nf4_block][place / nf4_per_word] >> 4 * (place % nf4_per_word);
    const float scale = scales[i / nf4_block][place * scales.columns / nf4_block];
    Vec<n> weights;
    for (int j = 0; j < n; j++) weights[j] = levels.of[word >> 4 * j & 15] * scale;
    store(out[row] + column, weights);
}

}  // namespace

void Dequantize::cuda(Gpu& gpu) const {
    const int64_t width = std::gcd(std::gcd(out.columns(), run()), std::gcd(first, stride));
    with_vecs(width, reads(out), [&]<class T, int n>(Vecs<T, n>) {
        launch<dequantize_kernel<T, n>>(gpu, one_thread_each(out.size() / n), out, codes, scales, first, stride);
    });
}

}  // namespace titanite
