// Both are little work, and are limited by latency.
#include "kernels/balance.h"
#include "kernels/cuda/softmax.cuh"

namespace titanite {
namespace {

using namespace cuda;

// A block owns one count, and reads all of its sample's choices.
__global__ void count_choices_kernel(Matrix<float> counts, const int32_t* experts, const int32_t* offsets, int64_t k) {
    const int64_t sample = blockIdx.x / counts.columns;
    const int expert = static_cast<int>(blockIdx.x % counts.columns);
    const int64_t end = offsets[sample + 1] * k;
    float count = 0;
#pragma unroll 4
    for (int64_t choice = offsets[sample] * k + threadIdx.x; choice < end; choice += blockDim.x)
        count += experts[choice] == expert ? 1.0F : 0.0F;
    count = block_reduce(count);
    if (threadIdx.x == 0) counts[sample][expert] = count;
}

// The last sample that starts at or before the token, which passes over empty ones.
__device__ int64_t sample_of(int64_t token, const int32_t* offsets, int64_t samples) {
    int64_t first = 0;
    for (int64_t end = samples; end - first > 1;) {
        const int64_t middle = (first + end) / 2;
        if (offsets[middle] <= token) {
            first = middle;
        } else {
            end = middle;
        }
    }
    return first;
}

// A warp owns a token.
template <class T>
__global__ void balance_loss_kernel(Matrix<float> losses, Matrix<T> dlogits, Matrix<const float> logits,
                                    Matrix<const float> counts, const int32_t* offsets, int per_token,
                                    float gradient_scale) {
    const int64_t token = thread_index() / warp_size;
    if (token >= logits.rows) return;
    const int experts = static_cast<int>(logits.columns);
    const float* count = counts[sample_of(token, offsets, counts.rows)];
    const Softmax p(logits[token], experts);
    float choices = 0;
    float dot = 0;
    for (int e = lane(); e < experts; e += warp_size) {
        choices += count[e];
        dot += count[e] * p(e);
    }
    const float scale = static_cast<float>(experts * per_token) / warp_reduce(choices);  // E / n
    const float loss = scale * warp_reduce(dot);
    if (lane() == 0) *losses[token] = loss;
    if (!dlogits) return;
    for (int e = lane(); e < experts; e += warp_size) {
        Vec<1> gradient = load<1>(dlogits[token] + e);
        gradient[0] += gradient_scale * p(e) * (scale * count[e] - loss);
        store(dlogits[token] + e, gradient);
    }
}

}  // namespace

void CountChoices::cuda(Gpu& gpu) const {
    const Shape shape{counts.size(), threads_for(experts.size() / 8), reduce_bytes};
    launch<count_choices_kernel>(gpu, shape, counts, experts.data<int32_t>(), offsets.data<int32_t>(),
                                 experts.columns());
}

void BalanceLoss::cuda(Gpu& gpu) const {
    with_float_type(dlogits.dtype(), [&]<class T>(T) {
        launch<balance_loss_kernel<T>>(gpu, one_thread_each(logits.rows() * warp_size), losses, dlogits, logits, counts,
                                       offsets.data<int32_t>(), per_token, gradient_scale);
    });
}

}  // namespace titanite
