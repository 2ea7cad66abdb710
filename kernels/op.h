// What every operation declares.
//
// An operation is a plain struct of tensors and numbers, outputs first. `describe()` checks their shapes and says what
// is read and written; `cpu()` computes, and `cuda()` puts the same computation on a GPU's stream. Activations and
// weights are all fp32 or all bf16, arithmetic is fp32, and weight gradients are fp32 and are added to. Any tensor may
// have no rows. T counts tokens.
//
// In the formulas, dx is the gradient of the loss with respect to x, dy is that of the forward operation's output, and
// `*` is elementwise. Every backward operation is the chain rule: dx[j] = the sum over i of dy[i] * ∂y[i]/∂x[j].
#pragma once

#include <array>

#include "core/tensor.h"

namespace titanite {

class Gpu;

// Unused places are null, and an optional tensor may be absent.
using TensorList = std::array<const Tensor*, 8>;

// nvcc mistranslates `&tensors...`.
TensorList reads(const auto&... tensors) { return {std::addressof(tensors)...}; }
TensorList writes(const auto&... tensors) { return {std::addressof(tensors)...}; }

struct OpInfo {
    const char* name;
    TensorList reads;
    TensorList writes;
    int64_t flops;
    bool is_product = false;        // the flops are those of matrix products, which are all that MFU counts
    int64_t gpu_scratch_bytes = 0;  // the most that cuda() takes from the arena while it runs
};

}  // namespace titanite
