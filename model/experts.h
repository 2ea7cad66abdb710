// A mixture of experts: each token goes through the k SwiGLU MLPs that a router picks for it, and their results are
// mixed by the router's weights.
#pragma once

#include "model/config.h"
#include "model/mlp.h"

namespace titanite {

// How a checkpoint stores the experts. In memory they are always `fused`.
enum class ExpertLayout {
    separate,          // K.gate_proj.weight, K.up_proj.weight and K.down_proj.weight for each expert K
    fused,             // gate_up_proj (E, 2I, H) and down_proj (E, H, I)
    fused_transposed,  // gate_up_proj (E, H, 2I) and down_proj (E, I, H)
};

class Experts final : public FeedForward {
public:
    Experts(const Scope& scope, int64_t width, const ExpertsConfig& config, ExpertLayout layout);
    Tensor forward(const Pass& pass, std::any& saved, const Tensor& x) const override;
    Tensor backward(const Pass& pass, const std::any& saved, const Tensor& dy) const override;

private:
    int64_t count_;
    int64_t per_token_;
    bool normalize_;
    Linear router_;
    const Param& gate_up_;  // (E 2I, H)
    const Param& down_;     // (E H, I)
};

}  // namespace titanite
