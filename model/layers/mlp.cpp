#include "model/layers/mlp.h"

namespace titanite {
namespace {

struct MlpSaved {
    Tensor before;  // the activation function's input
    Tensor after;   // and its output
};

Tensor swiglu(const Pass& pass, const Tensor& gate_up) {
    Tensor y = pass.empty(gate_up.rows(), gate_up.columns() / 2);
    pass.run(SwigluForward{y, gate_up});
    return y;
}

Tensor swiglu_backward(const Pass& pass, const Tensor& gate_up, const Tensor& dy) {
    Tensor dgate_up = pass.device.empty_like(gate_up);
    pass.run(SwigluBackward{dgate_up, dy, gate_up});
    return dgate_up;
}

}  // namespace

SwigluMlp::SwigluMlp(const Scope& scope, int64_t width, int64_t inner)
    : gate_up_(Linear(scope,
                      {(scope / "gate_proj").weight({inner, width}).only_rows(share_of(inner, scope.tp())),
                       (scope / "up_proj").weight({inner, width}).only_rows(share_of(inner, scope.tp()))},
                      SplitBy::outputs)),
      down_(scope / "down_proj", width, inner, share_of(inner, scope.tp()), false) {}

Tensor SwigluMlp::forward(const Pass& pass, const Split& tp, std::any& saved, const Tensor& x) const {
    const Tensor gate_up = gate_up_.forward(pass, tp, x);  // (T, 2I / tp)
    const Tensor hidden = swiglu(pass, gate_up);           // (T, I / tp)
    saved = MlpSaved{gate_up, pass.unless_recomputed(hidden)};
    return down_.forward(pass, tp, hidden);  // (T / tp, H), like x
}

Tensor SwigluMlp::backward(const Pass& pass, const Split& tp, const std::any& saved, const Tensor& x,
                           const Tensor& dy) const {
    const auto& [gate_up, hidden] = std::any_cast<const MlpSaved&>(saved);
    const Tensor dhidden = down_.backward(pass, tp, hidden ? hidden : swiglu(pass, gate_up), dy);
    Arriving all_x = tp.all_gather(x);
    const Tensor dgate_up = swiglu_backward(pass, gate_up, dhidden);
    return gate_up_.backward(pass, tp, std::move(all_x), dgate_up);
}

GeluMlp::GeluMlp(const Scope& scope, int64_t in, int64_t inner, int64_t out, Gelu form)
    : fc1_(Linear::some_outputs(scope / "linear_fc1", inner, in, true)),
      fc2_(scope / "linear_fc2", out, inner, share_of(inner, scope.tp()), true),
      form_(form) {}

Tensor GeluMlp::gelu(const Pass& pass, const Tensor& x) const {
    Tensor y = pass.device.empty_like(x);
    pass.run(GeluForward{y, x, form_});
    return y;
}

Tensor GeluMlp::forward(const Pass& pass, const Split& tp, std::any& saved, const Tensor& x) const {
    const Tensor before = fc1_.forward(pass, tp, x);
    const Tensor after = gelu(pass, before);
    saved = MlpSaved{before, pass.unless_recomputed(after)};
    return fc2_.forward(pass, tp, after);
}

Tensor GeluMlp::backward(const Pass& pass, const Split& tp, const std::any& saved, const Tensor& x,
                         const Tensor& dy) const {
    const auto& [before, after] = std::any_cast<const MlpSaved&>(saved);
    const Tensor dafter = fc2_.backward(pass, tp, after ? after : gelu(pass, before), dy);
    Arriving all_x = tp.all_gather(x);
    const Tensor& dbefore = dafter;  // in place
    pass.run(GeluBackward{dbefore, dafter, before, form_});
    return fc1_.backward(pass, tp, std::move(all_x), dbefore);
}

}  // namespace titanite
