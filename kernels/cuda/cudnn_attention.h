// Attention by cuDNN. Each function does the whole operation and returns true, or does nothing and returns false,
// which leaves it to our own kernels. Gpu::settings decides which.
#pragma once

#include "kernels/cudnn_layout.h"

namespace titanite::cuda {

bool run_with_cudnn(Gpu& gpu, const AttentionForward& op);
bool run_with_cudnn(Gpu& gpu, const AttentionBackward& op);

// Compiles these now, on so many threads, since each takes about a second.
void prepare_cudnn(Gpu& gpu, const std::vector<CudnnShape>& shapes, int threads);

}  // namespace titanite::cuda
