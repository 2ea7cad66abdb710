// The softmax of one token's router logits, which the router and its balancing loss share.
#pragma once

#include <cfloat>

#include "kernels/cuda/reduce.cuh"

namespace titanite::cuda {

// The whole warp makes it.
struct Softmax {
    __device__ Softmax(const float* row, int count) : logits(row) {
        for (int e = lane(); e < count; e += warp_size) top = fmaxf(top, logits[e]);
        top = warp_reduce<Max>(top);
        for (int e = lane(); e < count; e += warp_size) total += expf(logits[e] - top);
        total = warp_reduce(total);
    }

    __device__ float operator()(int e) const { return expf(logits[e] - top) / total; }

    const float* logits;
    float top = -FLT_MAX;
    float total = 0;
};

}  // namespace titanite::cuda
