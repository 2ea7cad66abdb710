#include "model/experts.h"

#include "kernels/router.h"
#include "model/gather.h"

namespace titanite {
namespace {

struct Saved {
    Tensor x;
    RouterForward routing;
    SortByExpert sorting;
    Tensor gate_up;
    Tensor hidden;
    Tensor results;
};

// Each expert has one (out, in) matrix for each of `parts`. Fused, they are stacked under `fused_name`.
std::vector<Piece> pieces(const Scope& scope, ExpertLayout layout, const std::string& fused_name,
                          const std::vector<std::string>& parts, int64_t count, int64_t out, int64_t in) {
    if (layout != ExpertLayout::separate) {
        return {{(scope / fused_name).name(),
                 {count, std::ssize(parts) * out, in},
                 layout == ExpertLayout::fused_transposed}};
    }
    std::vector<Piece> result;
    for (int64_t expert = 0; expert < count; expert++) {
        for (const std::string& part : parts)
            result.push_back((scope / std::to_string(expert) / part).weight({out, in}));
    }
    return result;
}

// Linear's forward and backward, with a matrix for each expert.
Tensor project(const Pass& pass, const Param& weights, const Tensor& offsets, const Tensor& x) {
    Tensor y = pass.empty(x.rows(), weights.rows / (offsets.size() - 1));
    pass.run(GroupedMatmul{y, x, weights.weight(), Product::a_bt, offsets});
    return y;
}

Tensor project_backward(const Pass& pass, const Param& weights, const Tensor& offsets, const Tensor& x,
                        const Tensor& dy) {
    Tensor dx = pass.device.empty_like(x);
    pass.run(GroupedMatmul{dx, dy, weights.weight(), Product::a_b, offsets});
    pass.run(GroupedMatmul{weights.gradient(), dy, x, Product::at_b, offsets});
    return dx;
}

}  // namespace

Experts::Experts(const Scope& scope, int64_t width, const ExpertsConfig& config, ExpertLayout layout)
    : count_(config.count),
      per_token_(config.per_token),
      normalize_(config.normalize),
      router_(scope / "gate", count_, width, false),
      gate_up_(scope.random(
          pieces(scope / "experts", layout, "gate_up_proj", {"gate_proj", "up_proj"}, count_, config.width, width))),
      down_(scope.random(pieces(scope / "experts", layout, "down_proj", {"down_proj"}, count_, width, config.width))) {}

Tensor Experts::forward(const Pass& pass, std::any& saved, const Tensor& x) const {  // x: (T, H)
    Device& device = pass.device;
    const int64_t tokens = x.rows();
    const int64_t k = per_token_;

    // The logits stay in fp32, since rounding them would change which experts are chosen.
    const Tensor logits = router_.forward_into(pass, device.empty(DType::fp32, tokens, count_), x);
    const RouterForward routing{device.empty(DType::fp32, tokens, k), device.empty(DType::int32, tokens, k), logits,
                                normalize_};
    pass.run(routing);
    const SortByExpert sorting{device.empty(DType::int32, count_ + 1), device.empty(DType::int32, tokens, k),
                               device.empty(DType::int32, tokens * k), routing.experts};
    pass.run(sorting);

    const Tensor gate_up = project(pass, gate_up_, sorting.offsets, gather_rows(pass, x, sorting.tokens));  // (T k, 2I)
    const Tensor hidden = swiglu(pass, gate_up);                                                            // (T k, I)
    const Tensor results = project(pass, down_, sorting.offsets, hidden);                                   // (T k, H)

    Tensor y = device.empty_like(x);
    pass.run(CombineForward{y, results, sorting.slots, routing.weights});
    saved = Saved{x, routing, sorting, gate_up, hidden, results};
    return y;
}

Tensor Experts::backward(const Pass& pass, const std::any& saved, const Tensor& dy) const {
    const auto& [x, routing, sorting, gate_up, hidden, results] = std::any_cast<const Saved&>(saved);
    const Tensor dresults = pass.device.empty_like(results);
    const Tensor dweights = pass.device.empty_like(routing.weights);
    pass.run(CombineBackward{dresults, dweights, dy, results, sorting.slots, routing.weights});

    const Tensor dhidden = project_backward(pass, down_, sorting.offsets, hidden, dresults);
    const Tensor dgate_up = swiglu_backward(pass, gate_up, dhidden);
    // The sorted copy of x is k times its size, so it is made again rather than kept.
    const Tensor dsorted =
        project_backward(pass, gate_up_, sorting.offsets, gather_rows(pass, x, sorting.tokens), dgate_up);

    const Tensor dlogits = pass.empty(x.rows(), count_);
    pass.run(RouterBackward{dlogits, dweights, routing});
    Tensor dx = router_.backward(pass, x, dlogits);
    pass.run(CombineForward{dx, dsorted, sorting.slots, {}, dx});
    return dx;
}

}  // namespace titanite
