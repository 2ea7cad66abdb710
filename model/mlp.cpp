#include "model/mlp.h"

namespace titanite {
namespace {

struct Saved {
    Tensor x;
    Tensor before;  // the activation function's input
    Tensor after;   // and its output
};

}  // namespace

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

SwigluMlp::SwigluMlp(const Scope& scope, int64_t width, int64_t inner)
    : gate_up_(
          scope.random({(scope / "gate_proj").weight({inner, width}), (scope / "up_proj").weight({inner, width})})),
      down_(scope / "down_proj", width, inner, false) {}

Tensor SwigluMlp::forward(const Pass& pass, std::any& saved, const Tensor& x) const {  // x: (T, H)
    const Tensor gate_up = gate_up_.forward(pass, x);                                  // (T, 2I)
    const Tensor hidden = swiglu(pass, gate_up);                                       // (T, I)
    saved = Saved{x, gate_up, hidden};
    return down_.forward(pass, hidden);
}

Tensor SwigluMlp::backward(const Pass& pass, const std::any& saved, const Tensor& dy) const {
    const auto& [x, gate_up, hidden] = std::any_cast<const Saved&>(saved);
    const Tensor dhidden = down_.backward(pass, hidden, dy);
    const Tensor dgate_up = swiglu_backward(pass, gate_up, dhidden);
    return gate_up_.backward(pass, x, dgate_up);
}

GeluMlp::GeluMlp(const Scope& scope, int64_t in, int64_t inner, int64_t out, Gelu form)
    : fc1_(scope / "linear_fc1", inner, in, true), fc2_(scope / "linear_fc2", out, inner, true), form_(form) {}

Tensor GeluMlp::forward(const Pass& pass, std::any& saved, const Tensor& x) const {
    const Tensor before = fc1_.forward(pass, x);
    const Tensor after = pass.device.empty_like(before);
    pass.run(GeluForward{after, before, form_});
    saved = Saved{x, before, after};
    return fc2_.forward(pass, after);
}

Tensor GeluMlp::backward(const Pass& pass, const std::any& saved, const Tensor& dy) const {
    const auto& [x, before, after] = std::any_cast<const Saved&>(saved);
    const Tensor dhidden = fc2_.backward(pass, after, dy);
    pass.run(GeluBackward{dhidden, dhidden, before, form_});
    return fc1_.backward(pass, x, dhidden);
}

}  // namespace titanite
