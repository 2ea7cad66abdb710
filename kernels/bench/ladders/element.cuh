// Reading and writing one element of either type, as a float. The product's kernels move whole packs; see pack.cuh.
#pragma once

#include "kernels/cuda/pack.cuh"

namespace titanite::cuda {

template <class T>
__device__ float get(const T* from) {
    return load<1>(from)[0];
}

template <class T>
__device__ void put(T* to, float value) {
    store(to, Pack<1>{{value}});
}

}  // namespace titanite::cuda
