// LoRA: a frozen matmul y = x wᵀ learns through two thin matrices, a: (r, in) and b: (out, r).
//
//     u = x aᵀ          y += s u bᵀ                            s = alpha / r
//     du = s dy b       dx += du a       db += s dyᵀ u     da += duᵀ x
//
// The second line is a linear layer's backward twice over. The sums into y and dx are part of the frozen matmuls: see
// kernels/lora_matmul.h.
//
// Tensor parallelism needs no collective of its own. Where w is split by outputs, so is b; where by inputs, so is a.
// The other matrix is whole on every rank, which makes one term of its gradient, as it does of a norm's.
#pragma once

#include "kernels/lora_matmul.h"
#include "model/layers/scope.h"

namespace titanite {

enum class SplitBy { nothing, outputs, inputs };

// The adapters of one matmul. That may join several modules, as q, k and v do, of which any may have one.
class Lora {
public:
    Lora() = default;
    Lora(const Scope& scope, const Param& weight, SplitBy split);

    // What to add to y, with u, and what to add to dx, with du. Without adapters they are empty.
    LoraTerms forward(const Pass& pass, const Tensor& x) const;
    LoraTerms backward(const Pass& pass, const Tensor& dy) const;
    // For the x of the latest forward, which has kept u.
    void add_gradients(const Pass& pass, const Tensor& x, const Tensor& dy, const Tensor& du) const;

private:
    struct Module {
        const Param& b;
        Extent outputs;  // of the matmul
        Extent inner;    // of u
        float scale;
    };

    const Param* a_ = nullptr;     // all the adapters', one below the other, so that x is read once
    std::vector<Module> modules_;  // those that have an adapter
};

}  // namespace titanite
