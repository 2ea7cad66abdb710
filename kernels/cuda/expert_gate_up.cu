// The two ways to run ExpertGateUp. The fused kernel itself is in grouped_matmul_sm90.cu.
#include "kernels/cuda/grouped_matmul.h"
#include "kernels/cuda/vec.cuh"

namespace titanite {
namespace {

using namespace cuda;

// The matmul goes by sorted rows, and must know whose each one is. A thread owns one choice of a token.
__global__ void invert_slots_kernel(int32_t* row_tokens, float* row_weights, Matrix<const int32_t> slots,
                                    Matrix<const float> weights) {
    const auto [token, j] = my_vec<1>(slots.columns);
    if (token >= slots.rows || slots[token][j] < 0) return;
    row_tokens[slots[token][j]] = static_cast<int32_t>(token);
    row_weights[slots[token][j]] = weights[token][j];
}

}  // namespace

void cuda::expert_gate_up_fused(Gpu& gpu, const ExpertGateUp& op) {
    const Tensor row_tokens = gpu.scratch(DType::int32, op.rows());
    const Tensor row_weights = gpu.scratch(DType::fp32, op.rows());
    launch<invert_slots_kernel>(gpu, one_thread_each(op.weights.size()), row_tokens.data<int32_t>(),
                                row_weights.data<float>(), op.slots.of, op.weights);
    expert_gate_up_sm90(gpu, op, row_tokens, row_weights);
}

void cuda::expert_gate_up_unfused(Gpu& gpu, const ExpertGateUp& op) {
    op.run_unfused([&](int64_t rows, int64_t columns) { return gpu.scratch(op.x.dtype(), rows, columns); },
                   [&](const auto& step) { step.cuda(gpu); });
}

void ExpertGateUp::cuda(Gpu& gpu) const {
    if (prefers_sm90(gpu, *this)) return expert_gate_up_fused(gpu, *this);
    expert_gate_up_unfused(gpu, *this);
}

}  // namespace titanite
