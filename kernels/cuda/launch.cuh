// The one way in which kernels are launched.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/runtime.h"

namespace titanite::cuda {

// Grids and blocks have one dimension, since a grid's other two stop at 65,535.
struct Shape {
    int64_t blocks;
    int threads;
    int64_t shared_bytes = 0;
    unsigned cluster_blocks = 0;  // from sm_90 on; 0 for no clusters
};

// Naming this variable is enough to put a kernel on the list that Gpu loads at the start.
template <auto kernel>
inline const bool listed = (all_kernels().push_back(reinterpret_cast<const void*>(kernel)), true);

// The same as kernel<<<blocks, threads, shared_bytes, stream>>>(args...), except that there may be no blocks.
template <auto kernel, class... Args>
void launch(Gpu& gpu, const Shape& shape, const Args&... args) {
    EXPECT(listed<kernel> && shape.blocks <= INT32_MAX);
    if (shape.blocks == 0) return;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(shape.blocks);
    config.blockDim = dim3(shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = gpu.stream();
    cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {shape.cluster_blocks, 1, 1};
    config.attrs = &cluster;
    config.numAttrs = shape.cluster_blocks > 0 ? 1 : 0;
    check(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
}

}  // namespace titanite::cuda
