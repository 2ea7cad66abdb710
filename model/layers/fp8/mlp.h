// The decoder's MLP under --fp8. It gives the bits that SwigluMlp does with FP8 in its linear layers, but SwiGLU's
// kernels round and transpose their own results. So a layer's two widest tensors never exist in bf16, and the one that
// is kept for backward takes half the memory.
#pragma once

#include "model/layers/mlp.h"

namespace titanite {

class Fp8SwigluMlp final : public FeedForward {
public:
    // Adapters would need those tensors in bf16, and the fused kernels need aligned rows.
    static bool suits(const Scope& scope, int64_t inner);

    Fp8SwigluMlp(const Scope& scope, int64_t width, int64_t inner);
    Tensor forward(const Pass& pass, const Split& tp, std::any& saved, const Tensor& x) const override;
    Tensor backward(const Pass& pass, const Split& tp, const std::any& saved, const Tensor& x,
                    const Tensor& dy) const override;

private:
    const Param& gate_up_;  // (2I / tp, H)
    const Param& down_;     // (H, I / tp)
};

}  // namespace titanite
