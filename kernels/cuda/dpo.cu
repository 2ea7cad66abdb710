// A block owns a pair. There is one number for each label, so the launch itself is the limit.
#include "kernels/cuda/reduce.cuh"
#include "kernels/dpo.h"

namespace titanite {
namespace {

using namespace cuda;

constexpr int pair_threads = 128;

__global__ void dpo_weights_kernel(float* weights, Matrix<const float> scores, const int32_t* offsets,
                                   Matrix<const float> reference, float beta) {
    const int32_t* bounds = offsets + 2 * int64_t{blockIdx.x};
    const int first = bounds[0] + static_cast<int>(threadIdx.x);
    const auto sign = [=](int label) { return label < bounds[1] ? 1.0F : -1.0F; };
    float lead = 0;  // of the chosen side's log probability over the rejected's
    for (int label = first; label < bounds[2]; label += pair_threads) lead -= sign(label) * scores[label][0];
    const float margin = beta * (block_reduce(lead) - (reference[blockIdx.x][0] - reference[blockIdx.x][1]));
    const float weight = beta * sigmoid(-margin);
    for (int label = first; label < bounds[2]; label += pair_threads) weights[label] = sign(label) * weight;
}

}  // namespace

void DpoWeights::cuda(Gpu& gpu) const {
    launch<dpo_weights_kernel>(gpu, {reference.rows(), pair_threads, reduce_bytes}, weights.data<float>(), scores,
                               offsets.data<int32_t>(), reference, beta);
}

}  // namespace titanite
