#include "model/layers/experts.h"

#include <numeric>

#include "kernels/balance.h"
#include "kernels/expert_gate_up.h"
#include "model/micro_batch.h"

namespace titanite {

struct Experts::Saved {
    RouterForward routing;  // of this rank's tokens
    Split tokens;           // of all the ranks that share out the experts, each padded to the most that any has
    Tensor weights;         // for all those tokens
    Tensor offsets;
    Slots slots;
    int64_t room;  // the sorted tensors' rows
    Tensor gate_up;

    Tensor matmul(const Pass& pass, const Tensor& x, const ExpertLinear& linear, MatmulForm form) const {
        return linear.multiply(pass, {offsets, slots.spare_rows}, x, form);
    }

    void add_gradient(const Pass& pass, const ExpertLinear& linear, const Tensor& x, const Tensor& dy) const {
        linear.add_gradients(pass, {offsets, slots.spare_rows}, x, dy);
    }

    Arriving all_gather(const Pass& pass, const Tensor& x) const {
        if (x.rows() == tokens.mine().count) return tokens.all_gather(x);
        const Tensor padded = pass.device.empty(x.dtype(), tokens.mine().count, x.columns());
        pass.run(Copy{padded.slice_rows(0, x.rows()), x});
        return tokens.all_gather(padded);
    }

    Tensor dispatch(const Pass& pass, const Tensor& all_x) const {
        Tensor sorted = pass.empty(room, all_x.columns());
        pass.run(Dispatch{sorted, all_x, slots});
        return sorted;
    }

    // Returns gate_up and hidden, or those of them that are wanted.
    std::pair<Tensor, Tensor> first_half(const Pass& pass, Tensor all_x, const ExpertLinear& linear, bool wants_gate_up,
                                         bool wants_hidden) const {
        const int64_t inner = linear.outputs() / 2;
        const auto empty_if = [&](bool wanted, int64_t width) { return wanted ? pass.empty(room, width) : Tensor(); };
        if (pass.device.backend() == Backend::cuda && pass.dtype == DType::bf16 && linear.is_plain()) {
            const Tensor both = empty_if(wants_gate_up, 2 * inner);
            const Tensor hidden = empty_if(wants_hidden, inner);
            pass.run(ExpertGateUp{hidden, both, all_x, linear.weight(), offsets, weights, slots});
            return {both, hidden};
        }
        Tensor sorted = dispatch(pass, all_x);
        all_x = {};
        const Tensor both = matmul(pass, std::exchange(sorted, {}), linear, MatmulForm::a_bt);
        const Tensor hidden = empty_if(wants_hidden, inner);
        if (hidden) pass.run(ExpertSwiglu{hidden, both, weights, slots});
        return {wants_gate_up ? both : Tensor(), hidden};
    }

    Arriving combine(const Pass& pass, const Tensor& sorted) const {
        const Tensor term = tokens.empty(pass.dtype, sorted.columns());
        pass.run(Combine{term, sorted, slots});
        return tokens.reduce_scatter(term);
    }
};

namespace {

// Each expert has one (out, in) matrix for each of `parts`. Fused, they are stacked under `fused_name`.
ExpertLinear declare(const Scope& scope, ExpertLayout layout, const std::string& fused_name,
                     const std::vector<std::string>& parts, int64_t count, int64_t out, int64_t in) {
    Group& ep = scope.mesh().ep();
    const Extent mine = Cuts::even(count, ep.size())[ep.index()];
    std::vector<TensorSlice> slices;
    if (layout != ExpertLayout::separate) {
        const TensorSlice stack((scope / fused_name).name(), {count, std::ssize(parts) * out, in},
                                layout == ExpertLayout::fused_transposed);
        slices.push_back(stack.only_rows(mine.times(std::ssize(parts) * out)));
    }
    for (int64_t expert = 0; expert < count && layout == ExpertLayout::separate; expert++) {
        const Extent rows = mine.within({expert, 1}).times(out);  // all or none
        for (const std::string& part : parts)
            slices.push_back((scope / std::to_string(expert) / part).weight({out, in}).only_rows(rows));
    }
    return {scope, slices, count};
}

}  // namespace

Experts::Experts(const Scope& scope, int64_t width, const ExpertsConfig& config, ExpertLayout layout, int64_t layer)
    : mesh_(scope.mesh()),
      ep_(mesh_.ep()),
      layer_(layer),
      count_(config.count),
      per_token_(config.per_token),
      normalize_(config.normalize),
      router_(scope, {(scope / "gate").weight({count_, width})}, SplitBy::nothing),
      gate_up_(
          declare(scope / "experts", layout, "gate_up_proj", {"gate_proj", "up_proj"}, count_, config.width, width)),
      down_(declare(scope / "experts", layout, "down_proj", {"down_proj"}, count_, width, config.width)) {}

Tensor Experts::forward(const Pass& pass, const Split& /*tp*/, std::any& kept, const Tensor& x) const {  // x: (T, H)
    Device& device = pass.device;
    const int64_t tokens = x.rows();
    const int64_t padded = std::ranges::max(pass.batch.ep_tokens);
    Saved& saved = kept.emplace<Saved>();
    saved.tokens = {&ep_, Cuts::even(ep_.size() * padded, ep_.size())};

    // The logits stay in fp32, since rounding them would change which experts are chosen.
    const Tensor logits = router_.forward_into(pass, device.empty(DType::fp32, tokens, count_), x);
    const Tensor weights = device.empty(DType::fp32, padded, per_token_);
    const Tensor experts = device.empty(DType::int32, padded, per_token_);
    const std::vector<int32_t> no_expert((padded - tokens) * per_token_, -1);
    device.upload(experts.slice_rows(tokens, padded - tokens), no_expert.data(), std::ssize(no_expert) * 4);
    saved.routing = {weights.slice_rows(0, tokens), experts.slice_rows(0, tokens), logits, normalize_};
    pass.run(saved.routing);
    if (!pass.training && pass.batch.router_tally)  // the metrics count layers that have no backward too
        add_balancing(pass, saved.routing, device.zeros(pass.dtype, tokens, count_));

    Arriving all_experts = saved.tokens.all_gather(experts);
    Arriving all_weights = saved.tokens.all_gather(weights);
    Tensor all_x = pass.await(saved.all_gather(pass, x));
    saved.weights = all_weights.wait();
    sort(pass, saved, all_experts.wait());

    const bool keeps_gate_up = pass.training && ep_.size() == 1;  // with its spare rows it is too large to keep
    Tensor hidden;                                                // (about T k, I)
    std::tie(saved.gate_up, hidden) = saved.first_half(pass, std::move(all_x), gate_up_, keeps_gate_up, true);
    Arriving y = saved.combine(pass, saved.matmul(pass, hidden, down_, MatmulForm::a_bt));
    hidden = {};
    return pass.await(std::move(y)).slice_rows(0, tokens);
}

// There is room for every token to choose as many of this rank's experts as it can, so no routing can overflow it. What
// is expected serves only to count the work.
void Experts::sort(const Pass& pass, Saved& saved, const Tensor& experts) const {
    const std::vector<int64_t>& tokens = pass.batch.ep_tokens;
    const int64_t all = std::accumulate(tokens.begin(), tokens.end(), int64_t{0});
    const int64_t own = tokens[ep_.index()];
    const Extent mine = Cuts::even(count_, ep_.size())[ep_.index()];
    const int64_t coming = own + pass.device.expected_of_others(all - own);
    saved.room = all * std::min(per_token_, mine.count);
    const int64_t expected = std::min(saved.room, coming * per_token_ / ep_.size());

    saved.offsets = pass.device.empty(DType::int32, mine.count + 1);
    saved.slots = {pass.device.empty_like(experts), saved.room - expected};
    pass.run(SortByExpert{saved.offsets, saved.slots.of, experts, static_cast<int32_t>(mine.first)});
}

Tensor Experts::backward(const Pass& pass, const Split& /*tp*/, const std::any& kept, const Tensor& x,
                         const Tensor& dy) const {
    const auto& saved = std::any_cast<const Saved&>(kept);
    Arriving all_x = saved.all_gather(pass, x);
    auto [arriving_dweights, arriving_dx] = experts_backward(pass, saved, std::move(all_x), saved.all_gather(pass, dy));
    Tensor dx = pass.await(std::move(arriving_dx)).slice_rows(0, x.rows());

    const Tensor dlogits = pass.empty(x.rows(), count_);
    pass.run(RouterBackward{dlogits, arriving_dweights.wait().slice_rows(0, x.rows()), saved.routing});
    add_balancing(pass, saved.routing, dlogits);
    router_.add_gradients(pass, x, dlogits, router_.input_gradient(pass, dx, dlogits, /*add=*/true));
    return dx;
}

// Returns dweights and dx. The sorted tensors are large, so each goes as soon as it can.
std::pair<Arriving, Arriving> Experts::experts_backward(Pass pass, const Saved& saved, Arriving all_x,
                                                        Arriving all_dy) const {
    if (ep_.size() > 1) pass.put_off = nullptr;  // that would keep them for every layer
    const Tensor x = pass.await(std::move(all_x));
    Tensor gate_up = saved.gate_up;
    if (!gate_up) {
        const Label& label = pass.device.label;
        const Labelled labelled(pass.device, {label.block, Label::recompute, label.micro_batch});
        gate_up = saved.first_half(pass, x, gate_up_, true, false).first;
    }

    Tensor dresults = saved.dispatch(pass, all_dy.wait());
    Tensor dhidden = saved.matmul(pass, dresults, down_, MatmulForm::a_b);
    const Tensor& hidden = dhidden;  // takes its place
    const Tensor dgate_up = pass.device.empty_like(gate_up);
    const Tensor dweights = saved.tokens.empty(DType::fp32, per_token_);
    pass.run(ExpertSwigluBackward{dgate_up, dweights, dhidden, {hidden, gate_up, saved.weights, saved.slots}});
    saved.add_gradient(pass, down_, hidden, dresults);
    gate_up = dhidden = dresults = {};

    std::pair sums{saved.tokens.reduce_scatter(dweights),
                   saved.combine(pass, saved.matmul(pass, dgate_up, gate_up_, MatmulForm::a_b))};
    if (gate_up_.learns()) saved.add_gradient(pass, gate_up_, saved.dispatch(pass, x), dgate_up);
    return sums;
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
    mesh_.sharing().all_reduce(counts).wait();
    pass.run(
        BalanceLoss{losses, dlogits, routing.logits, counts, batch.sample_offsets, per_token_, batch.balance_scale});
    pass.run(AddRowSum{tally.slice_columns(count_, 1), losses});
}

}  // namespace titanite
