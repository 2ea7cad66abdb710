// The two kernels behind GroupedMatmul, and the choice between them.
#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/expert_gate_up.h"

namespace titanite::cuda {

// For any GPU, type and alignment. With `thin`, slices of bf16 have half the depth, and so take less shared memory.
void grouped_matmul_sm80(Gpu& gpu, const GroupedMatmul& op, bool thin = false);

// For Hopper, in bf16, on tensors that suit TMA. A cluster has 1, 2 or 4 blocks.
constexpr int usual_cluster_blocks = 2;
void grouped_matmul_sm90(Gpu& gpu, const GroupedMatmul& op, int cluster_blocks = usual_cluster_blocks);
bool is_built_for_sm90();

// Whether the second can do this. The first time that it could, it is compared with the first, and the host waits.
bool prefers_sm90(Gpu& gpu, const GroupedMatmul& op);

// ExpertGateUp is either three operations, or the second kernel with each sorted row's token and weight at hand.
void expert_gate_up_unfused(Gpu& gpu, const ExpertGateUp& op);
void expert_gate_up_fused(Gpu& gpu, const ExpertGateUp& op);
void expert_gate_up_sm90(Gpu& gpu, const ExpertGateUp& op, const Tensor& row_tokens, const Tensor& row_weights);
bool prefers_sm90(Gpu& gpu, const ExpertGateUp& op);

// For GroupedMatmul::is_low_rank(), on any GPU.
void grouped_low_rank(Gpu& gpu, const GroupedMatmul& op);

}  // namespace titanite::cuda
