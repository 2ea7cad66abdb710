// A block owns a row of logits, which it reads twice and writes once. Memory bandwidth is the limit.
#include <cfloat>

#include "kernels/cross_entropy.h"
#include "kernels/cuda/reduce.cuh"

namespace titanite {
namespace {

using namespace cuda;

constexpr int most_threads = 1024;

template <class T, int n>
__global__ void __launch_bounds__(most_threads)
    cross_entropy_kernel(Matrix<float> scores, Matrix<T> logits, const int32_t* targets, float gradient_scale) {
    T* x = logits[blockIdx.x];
    const int words = static_cast<int>(logits.columns);
    const int stride = static_cast<int>(blockDim.x) * n;
    const int target = targets[blockIdx.x];
    const float target_logit = load<1>(x + target)[0];

    // The largest logit and the sum of exp(logit - largest) in one pass: the sum is scaled down whenever the largest
    // grows.
    float top = -FLT_MAX;
    float total = 0;
    bool beaten = false;
    int word = static_cast<int>(threadIdx.x) * n;
#pragma unroll 2
    for (; word < words; word += stride) {
        const Pack<n> pack = load<n>(x + word);
        const float before = top;
        for (int i = 0; i < n; i++) top = fmaxf(top, pack[i]);
        total *= fast_exp(before - top);
        for (int i = 0; i < n; i++) {
            total += fast_exp(pack[i] - top);
            beaten |= word + i < target ? pack[i] >= target_logit : pack[i] > target_logit;
        }
    }
    const float row_top = block_reduce<Max>(top);
    total = block_reduce(total * fast_exp(top - row_top));
    const float missed = block_reduce<Max>(beaten ? 1 : 0);
    if (threadIdx.x == 0) {
        scores[blockIdx.x][0] = logf(total) + (row_top - target_logit);
        scores[blockIdx.x][1] = 1 - missed;
    }
    if (gradient_scale == 0) return;

    // Backwards, since the end of the row is the likeliest to be in the cache still.
    const float inverse = 1 / total;
    for (word -= stride; word >= 0; word -= stride) {
        Pack<n> pack = load<n>(x + word);
        for (int i = 0; i < n; i++)
            pack[i] = gradient_scale * (fast_exp(pack[i] - row_top) * inverse - (word + i == target ? 1.0F : 0.0F));
        store(x + word, pack);
    }
}

}  // namespace

void CrossEntropy::cuda(Gpu& gpu) const {
    with_packs(logits.columns(), reads(logits), [&]<class T, int n>(Packs<T, n>) {
        const Shape shape{logits.rows(), threads_for(logits.columns() / n / 8, most_threads), reduce_bytes};
        launch<cross_entropy_kernel<T, n>>(gpu, shape, scores, logits, targets.data<int32_t>(), gradient_scale);
    });
}

}  // namespace titanite
