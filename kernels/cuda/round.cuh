// For a fused kernel that must give the bits of two separate ones, between which a result was stored in bf16.
#pragma once

#include "kernels/cuda/vec.cuh"

namespace titanite::cuda {

__device__ inline float round_to_bf16(float x) { return __uint_as_float(pack_bf16(0, x)); }

}  // namespace titanite::cuda
