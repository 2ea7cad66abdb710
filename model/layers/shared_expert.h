// Qwen3.5's mixture of experts: beside the routed experts, every token goes through one that is shared.
//
//     y = experts(x) + sigmoid(x w_gateᵀ) * mlp(x)
//
// The shared expert is an ordinary MLP, which tensor parallelism splits and expert parallelism does not. x is used
// three times, so dx is the sum of three terms.
#pragma once

#include "kernels/gate.h"
#include "model/layers/experts.h"

namespace titanite {

class WithSharedExpert final : public FeedForward {
public:
    WithSharedExpert(const Scope& scope, int64_t width, const ExpertsConfig& config, ExpertLayout layout, int64_t layer)
        : routed_(scope, width, config, layout, layer),
          shared_(scope / "shared_expert", width, config.shared_width),
          gate_(Linear(scope, {(scope / "shared_expert_gate").weight({1, width})}, SplitBy::nothing).without_fp8()) {}

    Tensor forward(const Pass& pass, const Split& tp, std::any& kept, const Tensor& x) const override {
        Saved& saved = kept.emplace<Saved>();
        const Tensor routed = routed_.forward(pass, tp, saved.routed, x);
        saved.ungated = shared_.forward(pass, tp, saved.shared, x);  // (T, H)
        saved.gate = gate_.forward(pass, x);                         // (T, 1)
        Tensor y = pass.device.empty_like(x);
        pass.run(GateForward{y, saved.ungated, saved.gate});
        pass.run(Add{y, y, routed});
        return y;
    }

    Tensor backward(const Pass& pass, const Split& tp, const std::any& kept, const Tensor& x,
                    const Tensor& dy) const override {
        const auto& saved = std::any_cast<const Saved&>(kept);
        Tensor dx = routed_.backward(pass, tp, saved.routed, x, dy);
        const Tensor dungated = pass.device.empty_like(dy), dgate = pass.device.empty_like(saved.gate);
        pass.run(GateBackward{dungated, dgate, dy, saved.ungated, saved.gate});
        gate_.add_gradients(pass, x, dgate, gate_.input_gradient(pass, dx, dgate, /*add=*/true));
        if (const Tensor dshared = shared_.backward(pass, tp, saved.shared, x, dungated))
            pass.run(Add{dx, dx, dshared});
        return dx;
    }

private:
    struct Saved {
        std::any routed;
        std::any shared;
        Tensor ungated;
        Tensor gate;
    };

    Experts routed_;
    SwigluMlp shared_;
    Linear gate_;
};

}  // namespace titanite
