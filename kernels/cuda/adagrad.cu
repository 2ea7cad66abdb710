// A thread owns one vec of parameters. Memory bandwidth is the limit: 22 bytes move for each.
#include <cmath>

#include "kernels/adagrad.h"
#include "kernels/cuda/vec.cuh"

namespace titanite {
namespace {

using namespace cuda;

template <int n>
__global__ void adagrad_kernel(float* master, float* squares, const float* gradient, Bf16* rounded, int64_t size,
                               const float* clip, AdagradCoefficients c) {
    const int64_t first = thread_index() * n;
    const float factor = *clip;
    if (first >= size || std::isnan(factor)) return;
    const Vec<n> raw = load<n>(gradient + first);
    Vec<n> weight = load<n>(master + first);
    Vec<n> sum = load<n>(squares + first);
    for (int i = 0; i < n; i++) {
        const float g = factor * raw[i] + c.weight_decay * weight[i];
        sum[i] += g * g;
        weight[i] -= c.lr * g / (sqrtf(sum[i]) + c.eps);
    }
    store(master + first, weight);
    store(squares + first, sum);
    if (rounded != nullptr) store(rounded + first, weight);
}

}  // namespace

void Adagrad::cuda(Gpu& gpu) const {
    with_vecs<float>(master.size(), reads(master, squares, gradient, rounded), [&]<int n>(Vecs<float, n>) {
        launch<adagrad_kernel<n>>(gpu, one_thread_each(master.size() / n), master.data<float>(), squares.data<float>(),
                                  gradient.data<float>(), rounded.data<Bf16>(), master.size(), clip.data<float>(),
                                  coefficients);
    });
}

}  // namespace titanite
