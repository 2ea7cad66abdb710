#include "model/layers/experts.h"

#include "kernels/balance.h"
#include "model/layers/gather.h"
#include "model/micro_batch.h"
#include "parallel/route.h"

namespace titanite {
namespace {

// How the sorted choices reach their experts.
struct Dispatch {
    Route route;
    Tensor offsets;  // of this rank's experts, in what arrives
};

struct ExpertsSaved {
    RouterForward routing;
    SortByExpert sorting;
    Dispatch dispatch;
    Tensor arrived;  // kept only if it came from other ranks
    Tensor gate_up;
    Tensor hidden;
    Tensor results;
};

// Each expert has one (out, in) matrix for each of `parts`. Fused, they are stacked under `fused_name`.
const Param& declare(const Scope& scope, ExpertLayout layout, const std::string& fused_name,
                     const std::vector<std::string>& parts, int64_t count, int64_t out, int64_t in) {
    Group& ep = scope.mesh().ep();
    const Extent mine = Cuts::even(count, ep.size())[ep.index()];
    std::vector<Piece> pieces;
    if (layout != ExpertLayout::separate) {
        const Piece stack((scope / fused_name).name(), {count, std::ssize(parts) * out, in},
                          layout == ExpertLayout::fused_transposed);
        pieces.push_back(stack.only_rows(mine.times(std::ssize(parts) * out)));
    }
    for (int64_t expert = 0; expert < count && layout == ExpertLayout::separate; expert++) {
        const Extent rows = mine.within({expert, 1}).times(out);  // all or none
        for (const std::string& part : parts)
            pieces.push_back((scope / std::to_string(expert) / part).weight({out, in}).only_rows(rows));
    }
    return scope.split(ep).random(pieces);
}

// The host must know the messages' sizes, so this waits for the router. What arrives is in order of expert, and then of
// the rank that sent it. No token is dropped. The null device has no choices to count. It supposes that they are
// even, but for the skew of what the others send to this rank, which cannot be more than all they have.
Dispatch plan_dispatch(Group& ep, const SortByExpert& sorting, const std::vector<int64_t>& tokens) {
    Dispatch dispatch{Route(ep), sorting.offsets};
    if (ep.size() == 1) return dispatch;
    Device& device = ep.device();
    Tensor gathered;
    ep.all_gather(gathered, sorting.offsets.as(DType::fp32)).wait();
    const std::vector<int32_t> all = device.download<int32_t>(gathered.as(DType::int32));
    const auto experts = static_cast<int>(sorting.offsets.size() - 1);
    const auto bound = [&](int member, int expert) -> int64_t {
        if (device.is_null()) return tokens[member] * sorting.experts.columns() * expert / experts;
        return all[member * (experts + 1) + expert];
    };
    const auto slots = [&](int member, int expert) {
        return Extent{bound(member, expert), bound(member, expert + 1) - bound(member, expert)};
    };
    const double skew = device.is_null() ? std::min<double>(device.supposed_skew, ep.size()) : 1;

    const int each = experts / ep.size();
    for (int expert = 0; expert < experts; expert++) dispatch.route.send(expert / each, slots(ep.index(), expert));
    std::vector<int32_t> offsets{0};
    for (int expert = ep.index() * each; expert < (ep.index() + 1) * each; expert++) {
        for (int member = 0; member < ep.size(); member++) {
            const auto count = static_cast<double>(slots(member, expert).count);
            dispatch.route.receive(member, static_cast<int64_t>(member == ep.index() ? count : count * skew));
        }
        offsets.push_back(static_cast<int32_t>(dispatch.route.rows_received()));
    }
    dispatch.offsets = device.upload(offsets, each + 1);
    return dispatch;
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
    if (!weights.learns()) return dx;
    pass.now_or_later([=, &weights, &device = pass.device] {
        device.run(GroupedMatmul{weights.gradient(), dy, x, Product::at_b, offsets, true});
    });
    return dx;
}

}  // namespace

Experts::Experts(const Scope& scope, int64_t width, const ExpertsConfig& config, ExpertLayout layout, int64_t layer)
    : mesh_(scope.mesh()),
      layer_(layer),
      count_(config.count),
      per_token_(config.per_token),
      normalize_(config.normalize),
      router_(scope.random({(scope / "gate").weight({count_, width})})),
      gate_up_(
          declare(scope / "experts", layout, "gate_up_proj", {"gate_proj", "up_proj"}, count_, config.width, width)),
      down_(declare(scope / "experts", layout, "down_proj", {"down_proj"}, count_, width, config.width)) {}

Tensor Experts::forward(const Pass& pass, const Split& /*tp*/, std::any& saved, const Tensor& x) const {  // x: (T, H)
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

    if (!pass.training && pass.batch.router_tally)  // the metrics count layers that have no backward too
        add_balancing(pass, routing, device.zeros(pass.dtype, tokens, count_));

    const Dispatch dispatch = plan_dispatch(mesh_.ep(), sorting, pass.batch.ep_tokens);

    Tensor arrived = dispatch.route.forward(gather_rows(pass, x, sorting.tokens));  // (about T k, H)
    const Tensor gate_up = project(pass, gate_up_, dispatch.offsets, arrived);
    if (mesh_.ep().size() == 1) arrived = {};  // it is k times the size of x, and quickly made again
    const Tensor hidden = swiglu(pass, gate_up);
    const Tensor results = dispatch.route.backward(project(pass, down_, dispatch.offsets, hidden));  // (T k, H)

    Tensor y = device.empty_like(x);
    pass.run(CombineForward{y, results, sorting.slots, routing.weights});
    saved = ExpertsSaved{
        routing, sorting, dispatch, pass.unless_recomputed(arrived), gate_up, pass.unless_recomputed(hidden), results};
    return y;
}

Tensor Experts::backward(const Pass& pass, const Split& /*tp*/, const std::any& saved, const Tensor& x,
                         const Tensor& dy) const {
    const auto& [routing, sorting, dispatch, arrived, gate_up, hidden, results] =
        std::any_cast<const ExpertsSaved&>(saved);
    const auto& [route, offsets] = dispatch;
    const Tensor dresults = pass.device.empty_like(results);
    const Tensor dweights = pass.device.empty_like(routing.weights);
    pass.run(CombineBackward{dresults, dweights, dy, results, sorting.slots, routing.weights});

    const Tensor dhidden =
        project_backward(pass, down_, offsets, hidden ? hidden : swiglu(pass, gate_up), route.forward(dresults));
    const Tensor dgate_up = swiglu_backward(pass, gate_up, dhidden);
    const Tensor dsorted = route.backward(project_backward(
        pass, gate_up_, offsets, arrived ? arrived : route.forward(gather_rows(pass, x, sorting.tokens)), dgate_up));

    const Tensor dlogits = pass.empty(x.rows(), count_);
    pass.run(RouterBackward{dlogits, dweights, routing});
    add_balancing(pass, routing, dlogits);
    Tensor dx = router_.backward(pass, x, dlogits);
    pass.run(CombineForward{dx, dsorted, sorting.slots, {}, dx});
    return dx;
}

// Counts the choices for the metrics, and adds the balancing loss's gradient. That loss is each sample's own, so
// neither packing nor layout can change it; a sample's tokens may lie on several ranks, so its counts are summed over
// them.
void Experts::add_balancing(const Pass& pass, const RouterForward& routing, const Tensor& dlogits) const {
    const MicroBatch& batch = pass.batch;
    const Tensor tally = batch.router_tally.slice_rows(layer_, 1);
    const Tensor counts = pass.device.empty(DType::fp32, batch.sample_offsets.size() - 1, count_);
    pass.run(CountChoices{counts, routing.experts, batch.sample_offsets});
    pass.run(AddRowSum{tally.slice_columns(0, count_), counts});
    if (batch.balance_scale == 0) return;
    const Tensor losses = pass.device.empty(DType::fp32, dlogits.rows());
    pass.run(BalanceLoss{losses, dlogits, routing.logits, mesh_.sharing().all_reduce(counts), batch.sample_offsets,
                         per_token_, batch.balance_scale});
    pass.run(AddRowSum{tally.slice_columns(count_, 1), losses});
}

}  // namespace titanite
