// Reading and writing one element of either type, as a float. The product's kernels move whole vecs; see vec.cuh.
#pragma once

#include "kernels/cuda/vec.cuh"

namespace titanite::cuda {

template <class T>
__device__ float get(const T* from) {
    return load<1>(from)[0];
}

template <class T>
__device__ void put(T* to, float value) {
    store(to, Vec<1>{{value}});
}

}  // namespace titanite::cuda
