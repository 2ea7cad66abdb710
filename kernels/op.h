// What every operation declares.
//
// An operation is a plain struct of tensors and numbers, outputs first. `describe()` checks their shapes and says what
// is read and written; `cpu()` computes, and `cuda()` puts the same computation on a GPU's stream. Activations and
// weights are all fp32 or all bf16, arithmetic is fp32, and weight gradients are fp32. Any tensor may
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
    bool is_matmul = false;         // the flops are those of matmuls, which are all that MFU counts
    int64_t gpu_scratch_bytes = 0;  // the most that cuda() takes from the arena while it runs
    int gpu_launches = 1;           // that cuda() makes; a call of cuBLASLt or cuDNN counts as one
    int64_t untouched_bytes = 0;    // of the listed tensors, such as a table's rows that no index names
    const void* op = nullptr;       // for a Watcher: the operation itself, whose type its name tells

    OpInfo in_launches(int count) && {
        gpu_launches = count;
        return *this;
    }
    OpInfo leaving(int64_t bytes) && {
        untouched_bytes = bytes;
        return *this;
    }
};

// What is left of a table when so many of its rows are picked by index.
inline int64_t bytes_beyond(const Tensor& table, int64_t rows) {
    return rows < table.rows() ? (table.rows() - rows) * table.columns() * size_of(table.dtype()) : 0;
}

}  // namespace titanite
