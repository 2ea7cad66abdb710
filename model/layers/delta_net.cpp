#include "model/layers/delta_net.h"

#include "kernels/conv.h"
#include "kernels/head_norm.h"
#include "model/generation_cache.h"
#include "model/layers/gather.h"
#include "model/micro_batch.h"

namespace titanite {

struct DeltaNet::Saved {
    Tensor z;
    Tensor inputs;  // p, a and b, of all the tokens
    Tensor qkv;     // after the convolution
    Tensor gates;
    Tensor states;  // the one that enters each chunk
    Tensor mixed;   // of this rank's tokens
    Tensor gated;
};

// Of `inputs`, or of their gradient.
struct DeltaNet::Columns {
    Columns(const Tensor& inputs, const DeltaNetConfig& heads)
        : p(inputs.slice_columns(0, heads.channels())),
          a(inputs.slice_columns(heads.channels(), heads.value_heads)),
          b(inputs.slice_columns(heads.channels() + heads.value_heads, heads.value_heads)) {}

    Tensor p, a, b;
};

namespace {

Tensor columns_from(const Tensor& x, int64_t first) { return x.slice_columns(first, x.columns() - first); }

// x / sqrt(sum(x²) + 1e-6) is an RMSNorm, with another eps and scale.
HeadNormInputs unit_length(const Tensor& qkv, const DeltaNetConfig& heads) {
    const auto size = static_cast<float>(heads.key_size);
    return {.x = qkv.slice_columns(0, 2 * heads.key_width()),
            .head_size = heads.key_size,
            .eps = 1e-6F / size,
            .scale = 1 / std::sqrt(size)};
}

// For generation: each sequence's new rows, after the last few that came before. `recent` becomes the last few of all.
Tensor after_recent(const Pass& pass, const GenerationCache& cache, const Tensor& recent, const Tensor& fresh) {
    Tensor all = pass.device.zeros(pass.dtype, recent.rows() + fresh.rows(), fresh.columns());
    pass.run(AddToRows{all, recent, cache.recent_at});
    pass.run(AddToRows{all, fresh, cache.new_at});
    pass.run(GatherRows{recent, all, cache.last_at});
    return all;
}

}  // namespace

Tensor DeltaNet::forward(const Pass& pass, std::any& kept, const Tensor& x) const {  // x: (T / cp tp, H)
    const AttentionContext& context = pass.batch.decoder;
    Saved& saved = kept.emplace<Saved>();
    saved.z = in_.forward(pass, context.tp, x);  // (T / cp, (Hv dv + C + 2 Hv) / tp)
    saved.inputs = columns_from(saved.z, made_.value_width());
    saved.z = saved.z.slice_columns(0, made_.value_width());
    if (cp_.size() == 1) {
        saved.mixed = mix(pass, saved);  // (T, Hv dv / tp)
    } else {
        const Tensor z = pass.device.empty_like(saved.z);  // a view would keep all the other columns too
        pass.run(Copy{z, std::exchange(saved.z, z)});
        saved.inputs = inputs_exchange_.to_heads(pass, context.cp, {&saved.inputs, 1});  // (T, (C + 2 Hv) / cp tp)
        saved.mixed = pass.device.zeros(pass.dtype, z.rows(), z.columns());
        output_exchange_.add_to_tokens(pass, context.cp, mix(pass, saved), {&saved.mixed, 1});
    }
    const Tensor gated = gated_norm(pass, saved);
    saved.gated = pass.unless_recomputed(gated);
    return out_.forward(pass, context.tp, gated);
}

Tensor DeltaNet::backward(const Pass& pass, const std::any& kept, const Tensor& x, const Tensor& dy) const {
    const AttentionContext& context = pass.batch.decoder;
    const auto& saved = std::any_cast<const Saved&>(kept);
    Tensor dmixed = out_.backward(pass, context.tp, saved.gated ? saved.gated : gated_norm(pass, saved), dy);
    Arriving all_x = context.tp.all_gather(x);

    const int64_t width = made_.value_width() + made_.channels() + 2 * made_.value_heads;
    const Tensor dall = (cp_.size() == 1 ? pass.empty(dmixed.rows(), in_.row_stride())
                                         : pass.device.zeros(pass.dtype, dmixed.rows(), in_.row_stride()))
                            .slice_columns(0, width);
    const Tensor dz = dall.slice_columns(0, made_.value_width()), dinputs = columns_from(dall, made_.value_width());
    pass.run(HeadNormBackward{dmixed,
                              gradient_of(pass, &norm_),
                              dz,
                              dmixed,  // until now it was dgated
                              {saved.mixed, norm_.weight(), saved.z, made_.value_size, norm_eps_}});
    if (cp_.size() == 1) {
        mix_backward(pass, saved, dinputs, dmixed);
    } else {
        dmixed = output_exchange_.to_heads(pass, context.cp, {&dmixed, 1});
        const Tensor dregrouped = pass.device.empty_like(saved.inputs);
        mix_backward(pass, saved, dregrouped, dmixed);
        inputs_exchange_.add_to_tokens(pass, context.cp, dregrouped, {&dinputs, 1});
    }
    dmixed = {};
    return in_.backward(pass, context.tp, std::move(all_x), dall);
}

// From p, a and b to the delta rule's result.
Tensor DeltaNet::mix(const Pass& pass, Saved& saved) const {
    const GenerationCache* cache = pass.batch.decoder.cache;
    const auto [p, a, b] = Columns(saved.inputs, mixed_);
    const Tensor qkv = convolve(pass, p);
    saved.qkv = pass.unless_recomputed(qkv);
    saved.gates = pass.device.empty(DType::fp32, p.rows(), 2 * mixed_.value_heads);
    pass.run(DeltaGatesForward{saved.gates, a, b, mine(a_log_.weight()), mine(dt_bias_.weight())});

    const DeltaRuleInputs inputs = rule_inputs(pass, unit_heads(pass, qkv), qkv, saved.gates);
    saved.states = pass.empty(inputs.chunk_slots() * inputs.state_rows(), mixed_.value_size);
    Tensor mixed = pass.device.empty_like(inputs.v);
    pass.run(DeltaRuleForward{mixed, saved.states, cache != nullptr ? cache->layers[layer_].state : Tensor(), inputs});
    return mixed;
}

void DeltaNet::mix_backward(const Pass& pass, const Saved& saved, const Tensor& dinputs, const Tensor& dmixed) const {
    const auto [p, a, b] = Columns(saved.inputs, mixed_);
    const auto [dp, da, db] = Columns(dinputs, mixed_);
    const Tensor qkv = saved.qkv ? saved.qkv : convolve(pass, p);
    const Tensor dqkv = pass.device.empty_like(qkv), dgates = pass.device.empty_like(saved.gates);
    const DeltaRuleInputs d = rule_inputs(pass, dqkv, dqkv, dgates);
    pass.run(DeltaRuleBackward{d.q, d.k, d.v, dgates, dmixed, saved.states,
                               rule_inputs(pass, unit_heads(pass, qkv), qkv, saved.gates)});

    pass.run(DeltaGatesBackward{da,
                                db,
                                mine(gradient_of(pass, &a_log_)),
                                mine(gradient_of(pass, &dt_bias_)),
                                dgates,
                                {saved.gates, a, b, mine(a_log_.weight()), mine(dt_bias_.weight())}});
    const Tensor dqk = dqkv.slice_columns(0, 2 * mixed_.key_width());  // changed in place; dv is final
    pass.run(HeadNormBackward{dqk, {}, {}, dqk, unit_length(qkv, mixed_)});
    pass.run(ConvBackward{dp, mine(gradient_of(pass, &conv_)), dqkv, p, mine(conv_.weight()), d.offsets});
}

Tensor DeltaNet::convolve(const Pass& pass, const Tensor& p) const {
    const AttentionContext& context = pass.batch.decoder;
    const GenerationCache* cache = context.cache;
    const Tensor rows = cache != nullptr ? after_recent(pass, *cache, cache->layers[layer_].recent, p) : p;
    const Tensor& offsets = cache != nullptr ? cache->joined_offsets : context.sequences.query_offsets;
    const Tensor qkv = pass.device.empty_like(rows);
    pass.run(ConvForward{qkv, rows, mine(conv_.weight()), offsets});
    return cache != nullptr ? gather_rows(pass, qkv, cache->new_at) : qkv;
}

Tensor DeltaNet::unit_heads(const Pass& pass, const Tensor& qkv) const {
    Tensor qk = pass.empty(qkv.rows(), 2 * mixed_.key_width());
    pass.run(HeadNormForward{qk, unit_length(qkv, mixed_)});
    return qk;
}

Tensor DeltaNet::gated_norm(const Pass& pass, const Saved& saved) const {
    Tensor gated = pass.device.empty_like(saved.mixed);
    pass.run(HeadNormForward{gated, {saved.mixed, norm_.weight(), saved.z, made_.value_size, norm_eps_}});
    return gated;
}

// q and k are columns of the first tensor, and v of the second.
DeltaRuleInputs DeltaNet::rule_inputs(const Pass& pass, const Tensor& qk, const Tensor& qkv,
                                      const Tensor& gates) const {
    const int64_t width = mixed_.key_width();
    return {qk.slice_columns(0, width),
            qk.slice_columns(width, width),
            columns_from(qkv, 2 * width),
            gates,
            pass.batch.decoder.sequences.query_offsets,
            mixed_.key_heads};
}

// --- The parameters, and which heads each rank has

Tensor DeltaNet::mine(const Tensor& rows) const {
    const int64_t count = rows.rows() / cp_.size();
    return rows.slice_rows(cp_.index() * count, count);
}

namespace {

// The channels of q, k and v that one of some ranks has.
std::array<Extent, 3> channels_of(const DeltaNetConfig& all, int ranks, int rank) {
    const Extent q = Cuts::even(all.key_width(), ranks)[rank], v = Cuts::even(all.value_width(), ranks)[rank];
    return {q, Extent{all.key_width() + q.first, q.count}, Extent{2 * all.key_width() + v.first, v.count}};
}

TensorSlice my_rows(const Scope& scope, const TensorSlice& whole) {
    return whole.only_rows(Cuts::even(whole.rows.count, scope.tp().size())[scope.tp().index()]);
}

Linear delta_net_inputs(const Scope& scope, const DeltaNetConfig& all, int64_t width) {
    std::vector<TensorSlice> slices{my_rows(scope, (scope / "in_proj_z").weight({all.value_width(), width}))};
    for (const Extent rows : channels_of(all, scope.tp().size(), scope.tp().index()))
        slices.push_back((scope / "in_proj_qkv").weight({all.channels(), width}).only_rows(rows));
    return {scope, slices, SplitBy::outputs};
}

Linear delta_net_gates(const Scope& scope, const DeltaNetConfig& all, int64_t width) {
    std::vector<TensorSlice> slices;
    for (const char* name : {"in_proj_a", "in_proj_b"})
        slices.push_back(my_rows(scope, (scope / name).weight({all.value_heads, width})));
    return Linear(scope, slices, SplitBy::outputs).without_fp8();
}

// The channels of each rank of cp lie together.
const Param& delta_net_conv(const Scope& scope, const DeltaNetConfig& all) {
    const int cp = scope.mesh().cp().size();
    std::vector<TensorSlice> slices;
    for (int member = 0; member < cp; member++) {
        for (const Extent rows : channels_of(all, scope.tp().size() * cp, scope.tp().index() * cp + member))
            slices.push_back((scope / "conv1d").weight({all.channels(), 1, all.taps}).only_rows(rows));
    }
    return scope.split().random(slices);
}

const Param& for_each_head(const Scope& scope, const DeltaNetConfig& all, Init init) {
    return scope.split().add({my_rows(scope, {scope.name(), {all.value_heads}})}, init);
}

}  // namespace

DeltaNet::DeltaNet(const Scope& scope, const DecoderConfig& config, int64_t layer)
    : layer_(layer),
      cp_(scope.mesh().cp()),
      made_(config.delta_net->shared_among(scope.tp().size())),
      mixed_(made_.shared_among(cp_.size())),
      norm_eps_(config.norm_eps),
      in_(delta_net_inputs(scope, *config.delta_net, config.width)),
      conv_(delta_net_conv(scope, *config.delta_net)),
      a_log_(for_each_head(scope / "A_log", *config.delta_net, {.mean = 8.005F, .bound = 7.995F, .logarithm = true})),
      dt_bias_(for_each_head(scope / "dt_bias", *config.delta_net, {.mean = 1})),
      norm_((scope / "norm").ones(made_.value_size)),
      out_(scope / "out_proj", config.width, config.delta_net->value_width(),
           Extent{scope.tp().index(), 1}.times(made_.value_width()), false),
      inputs_exchange_(cp_.size()),
      output_exchange_(cp_.size()) {
    in_.append(delta_net_gates(scope, *config.delta_net, config.width));
    plan_exchanges();
}

void DeltaNet::plan_exchanges() {
    const int64_t heads = mixed_.value_heads;
    for (int member = 0; member < cp_.size(); member++) {
        for (const Extent columns : channels_of(made_, cp_.size(), member)) inputs_exchange_.give(member, 0, columns);
        for (const int64_t first : {made_.channels(), made_.channels() + made_.value_heads})  // of a, and of b
            inputs_exchange_.give(member, 0, {first + member * heads, heads});
        output_exchange_.give(member, 0, Extent{member, 1}.times(mixed_.value_width()));
    }
}

}  // namespace titanite
