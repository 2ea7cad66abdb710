#include "model/layers/fp8/mlp.h"

namespace titanite {
namespace {

struct Fp8MlpSaved {
    Tensor gate_up;
    Fp8Matrix hidden_t;  // without values if it is to be recomputed, or is not needed
};

Fp8Matrix fp8_swiglu(Device& device, const Tensor& gate_up, fp8::Forms forms) {
    Fp8Matrix hidden = fp8::empty(device, Fp8Format::e4m3, gate_up.rows(), gate_up.columns() / 2, forms);
    device.run(Fp8Swiglu{hidden, gate_up});
    return hidden;
}

Fp8Matrix fp8_swiglu_backward(Device& device, const Tensor& gate_up, const Tensor& dy, fp8::Forms forms) {
    Fp8Matrix dgate_up = fp8::empty(device, Fp8Format::e5m2, gate_up.rows(), gate_up.columns(), forms);
    device.run(Fp8SwigluBackward{dgate_up, dy, gate_up});
    return dgate_up;
}

}  // namespace

bool Fp8SwigluMlp::suits(const Scope& scope, int64_t inner) {
    const auto is_adapted = [&](const std::string& module) { return module.starts_with(scope.name() + "."); };
    return scope.tuning().fp8 && std::ranges::none_of(scope.tuning().adapted, is_adapted) &&
           share_of(inner, scope.tp()).count % 8 == 0;
}

Fp8SwigluMlp::Fp8SwigluMlp(const Scope& scope, int64_t width, int64_t inner)
    : gate_up_(
          scope.split().random({(scope / "gate_proj").weight({inner, width}).only_rows(share_of(inner, scope.tp())),
                                (scope / "up_proj").weight({inner, width}).only_rows(share_of(inner, scope.tp()))})),
      down_(scope.split().random(
          {(scope / "down_proj").weight({width, inner}).only_columns(share_of(inner, scope.tp()))})) {}

// The collectives and yields are those of tensor_parallel.h.
Tensor Fp8SwigluMlp::forward(const Pass& pass, const Split& tp, std::any& saved, const Tensor& x) const {
    Device& device = pass.device;
    Fp8Matrix all_x = fp8::values_of(device, pass.await(tp.all_gather(x)));
    const Tensor gate_up = pass.empty(all_x.rows, gate_up_.rows);  // (T, 2I / tp)
    fp8::forward(device, gate_up, std::exchange(all_x, {}), gate_up_.weight());

    const bool keep = pass.training && down_.learns() && pass.recompute != Recompute::selective;
    Fp8Matrix hidden = fp8_swiglu(device, gate_up, {.values = true, .transposed = keep});  // (T, I / tp)
    saved = Fp8MlpSaved{gate_up, hidden.t()};

    yield_between_matmuls(pass, tp);
    Tensor term = tp.empty(pass.dtype, down_.rows);
    fp8::forward(device, term, std::exchange(hidden, {}), down_.weight());
    return pass.await(tp.reduce_scatter(std::exchange(term, {})));  // (T / tp, H), like x
}

Tensor Fp8SwigluMlp::backward(const Pass& pass, const Split& tp, const std::any& saved, const Tensor& x,
                              const Tensor& dy) const {
    Device& device = pass.device;
    const auto& [gate_up, hidden_t] = std::any_cast<const Fp8MlpSaved&>(saved);
    Fp8Matrix all_dy = fp8::gradient_for(down_, device, pass.await(tp.all_gather(dy)));
    Tensor dhidden = pass.empty(gate_up.rows(), down_.columns);
    Fp8Matrix dy_t = fp8::input_gradient(device, dhidden, std::exchange(all_dy, {}), down_.weight());
    if (down_.learns()) {
        fp8::add_weight_gradient(
            pass, down_, hidden_t.values ? hidden_t : fp8_swiglu(device, gate_up, {.transposed = true}).t(), dy_t);
    }
    dy_t = {};

    Arriving all_x = tp.all_gather(x);
    Fp8Matrix dgate_up = fp8_swiglu_backward(device, gate_up, std::exchange(dhidden, {}),
                                             {.values = true, .transposed = gate_up_.learns()});
    yield_between_matmuls(pass, tp);
    Tensor term = tp.empty(pass.dtype, gate_up_.columns);
    Fp8Matrix dgate_up_t = fp8::input_gradient(device, term, std::exchange(dgate_up, {}), gate_up_.weight());
    Arriving dx = tp.reduce_scatter(std::exchange(term, {}));

    Tensor arrived = all_x.wait();
    if (gate_up_.learns()) fp8::add_weight_gradient(pass, gate_up_, fp8::transpose_of(device, arrived), dgate_up_t);
    arrived = {};
    dgate_up_t = {};
    return pass.await(std::move(dx));
}

}  // namespace titanite
