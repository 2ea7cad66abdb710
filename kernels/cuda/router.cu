// Routing is little work, and is limited by latency.
#include "kernels/cuda/softmax.cuh"
#include "kernels/router.h"

namespace titanite {
namespace {

using namespace cuda;

// A warp owns a token. Positive floats compare as their bits do, so a probability's bits followed by the expert's
// number counted downwards make a key that orders the experts, with no ties. Even NaN then chooses k different ones.
__global__ void router_kernel(Matrix<float> weights, Matrix<int32_t> experts, Matrix<const float> logits,
                              bool normalize) {
    const int64_t token = thread_index() / warp_size;
    if (token >= logits.rows) return;
    const int count = static_cast<int>(logits.columns);
    const Softmax p(logits[token], count);
    int64_t last = INT64_MAX;
    float total = 0;
    for (int j = 0; j < experts.columns; j++) {
        int64_t best = 0;
        for (int e = lane(); e < count; e += warp_size) {
            const int64_t key = static_cast<int64_t>(__float_as_uint(fabsf(p(e)))) << 32 | (count - e);
            if (key < last) best = max(best, key);
        }
        last = warp_reduce<Max>(best);
        if (lane() != 0) continue;
        experts[token][j] = count - static_cast<int32_t>(last);
        total += weights[token][j] = __uint_as_float(last >> 32);
    }
    if (lane() != 0 || !normalize) return;
    for (int j = 0; j < experts.columns; j++) weights[token][j] /= total;
}

// A warp owns a token.
template <class T>
__global__ void router_backward_kernel(Matrix<T> dlogits, Matrix<const float> dweights, Matrix<const float> weights,
                                       Matrix<const int32_t> experts, Matrix<const float> logits, bool normalize) {
    const int64_t token = thread_index() / warp_size;
    if (token >= logits.rows) return;
    const int count = static_cast<int>(logits.columns);
    const Softmax p(logits[token], count);
    float expected = 0;
    for (int j = 0; j < experts.columns; j++) expected += weights[token][j] * dweights[token][j];
    for (int e = lane(); e < count; e += warp_size) {
        float gradient = normalize ? 0 : -p(e) * expected;
        for (int j = 0; j < experts.columns; j++) {
            if (experts[token][j] == e) gradient = weights[token][j] * (dweights[token][j] - expected);
        }
        store(dlogits[token] + e, Vec<1>{{gradient}});
    }
}

}  // namespace

void RouterForward::cuda(Gpu& gpu) const {
    launch<router_kernel>(gpu, one_thread_each(logits.rows() * warp_size), weights, experts, logits, normalize);
}

void RouterBackward::cuda(Gpu& gpu) const {
    with_float_type(dlogits.dtype(), [&]<class T>(T) {
        launch<router_backward_kernel<T>>(gpu, one_thread_each(dlogits.rows() * warp_size), dlogits, dweights,
                                          forward.weights, forward.experts, forward.logits, forward.normalize);
    });
}

}  // namespace titanite
