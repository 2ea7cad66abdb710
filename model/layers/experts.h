// A mixture of experts: each token goes through the k SwiGLU MLPs that a router picks for it, and their results are
// mixed by the router's weights.
//
//     logits = x w_routerᵀ                    dx += dlogits w_router
//     weights = top_k(softmax(logits))        dlogits = router'(dweights) + the balancing loss's
//     sorted = dispatch(x)                    dx = combine(dsorted)
//     gate_up = sorted w_gate_upᵀ             dsorted = dgate_up w_gate_up
//     hidden = weights * swiglu(gate_up)      dgate_up, dweights = swiglu'(dhidden)
//     results = hidden w_downᵀ                dhidden = dresults w_down
//     y = combine(results)                    dresults = dispatch(dy)
//
// The right column is the backward pass, read from the bottom up. kernels/router.h and kernels/dispatch.h derive its
// parts.
//
// Under expert parallelism a rank has only some of the experts, whole. Every rank routes its own tokens. Then all the
// tokens are gathered, each rank makes its experts' term of y for them, and a reduce-scatter sums the terms. No
// message's size depends on the routers, so the host never waits for them.
#pragma once

#include "kernels/dispatch.h"
#include "kernels/router.h"
#include "model/config/config.h"
#include "model/layers/expert_linear.h"
#include "model/layers/mlp.h"

namespace titanite {

// How a checkpoint stores the experts. In memory they are always `fused`.
enum class ExpertLayout {
    separate,          // K.gate_proj.weight, K.up_proj.weight and K.down_proj.weight for each expert K
    fused,             // gate_up_proj (E, 2I, H) and down_proj (E, H, I)
    fused_transposed,  // gate_up_proj (E, H, 2I) and down_proj (E, I, H)
};

class Experts final : public FeedForward {
public:
    Experts(const Scope& scope, int64_t width, const ExpertsConfig& config, ExpertLayout layout, int64_t layer);
    Tensor forward(const Pass& pass, const Split& tp, std::any& saved, const Tensor& x) const override;
    Tensor backward(const Pass& pass, const Split& tp, const std::any& saved, const Tensor& x,
                    const Tensor& dy) const override;

private:
    struct Saved;

    void sort(const Pass& pass, Saved& saved, const Tensor& experts) const;
    std::pair<Arriving, Arriving> experts_backward(Pass pass, const Saved& saved, Arriving all_x,
                                                   Arriving all_dy) const;
    void add_balancing(const Pass& pass, const RouterForward& routing, const Tensor& dlogits) const;

    Mesh& mesh_;
    Group& ep_;
    int64_t layer_;
    int64_t count_;
    int64_t per_token_;
    bool normalize_;
    Linear router_;
    ExpertLinear gate_up_;  // (E 2I / ep, H)
    ExpertLinear down_;     // (E H / ep, I)
};

}  // namespace titanite
