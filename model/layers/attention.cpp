#include "model/layers/attention.h"

#include <numeric>

#include "kernels/gate.h"
#include "kernels/rows.h"
#include "model/generation_cache.h"
#include "model/layers/norm.h"

namespace titanite {

Tensor Attention::forward(const Pass& pass, std::any& kept, const Tensor& x) const {  // x: (T / cp tp, H)
    const AttentionContext& context = pass.batch.*context_;
    Saved& saved = kept.emplace<Saved>();
    const Tensor all = qkv_.forward(pass, context.tp, x);
    saved.gate = all.slice_columns(0, gate_width_);
    saved.qkv = all.slice_columns(gate_width_, all.columns() - gate_width_);  // (T / cp, (Hq + 2 Hk) d / tp)
    const Tensor rotated = pass.device.empty_like(queries_and_keys(saved.qkv));
    pass.run(rope(pass, rotated, saved.qkv));
    saved.mixed = attend(pass, saved, split(rotated, saved.qkv));  // (T / cp, Hq d / tp)
    return out_.forward(pass, context.tp, gated(pass, saved));
}

Tensor Attention::backward(const Pass& pass, const std::any& kept, const Tensor& x, const Tensor& dy) const {
    const AttentionContext& context = pass.batch.*context_;
    const auto& saved = std::any_cast<const Saved&>(kept);
    Tensor dmixed = out_.backward(pass, context.tp, gated(pass, saved), dy);
    Arriving all_x = context.tp.all_gather(x);
    const int64_t rows = dmixed.rows(), width = gate_width_ + saved.qkv.columns();
    const Tensor dall = regrouping_ ? pass.device.zeros(pass.dtype, rows, width) : pass.empty(rows, width);
    const Tensor dqkv = dall.slice_columns(gate_width_, saved.qkv.columns());
    if (gate_width_ > 0)
        pass.run(GateBackward{dmixed, dall.slice_columns(0, gate_width_), dmixed, saved.mixed, saved.gate});
    attend_backward(pass, saved, dqkv, std::exchange(dmixed, {}));
    // dq and dk change in place. v is not rotated, so dv is final.
    const RopeForward turn = rope(pass, queries_and_keys(dqkv), saved.qkv);
    pass.run(RopeBackward{turn.out, gradient_of(pass, q_norm_), gradient_of(pass, k_norm_), turn.qk, turn.table,
                          turn.q_weight, turn.k_weight, heads_, norm_eps_, turn.unturned, norm_offset_});
    return qkv_.backward(pass, context.tp, std::move(all_x), dall);
}

// In a layer without RoPE, no column turns.
RopeForward Attention::rope(const Pass& pass, const Tensor& out, const Tensor& qkv) const {
    const Tensor& angles = (pass.batch.*context_).rope_table;
    const Tensor table = angles.slice_columns(0, form_.rope ? angles.columns() : 0);
    return {out,       queries_and_keys(qkv),        table,       weight_of(q_norm_), weight_of(k_norm_), heads_,
            norm_eps_, head_size_ - table.columns(), norm_offset_};
}

// Making this again for the backward pass costs less than keeping it.
Tensor Attention::gated(const Pass& pass, const Saved& saved) const {
    if (gate_width_ == 0) return saved.mixed;
    Tensor y = pass.device.empty_like(saved.mixed);
    pass.run(GateForward{y, saved.mixed, saved.gate});
    return y;
}

Tensor Attention::attend(const Pass& pass, Saved& saved, Heads heads) const {
    const AttentionContext& context = pass.batch.*context_;
    if (context.cache != nullptr) heads = extend_cache(pass, *context.cache, heads);
    if (regrouping_) heads = split_regrouped(regrouping_->inputs.to_heads(pass, context.cp, heads));

    const auto& [q, k, v] = heads;  // q: (T, Hq d / cp tp)
    const Tensor lse = pass.device.empty(DType::fp32, q.rows(), q.columns() / head_size_);
    saved.attention = {pass.device.empty_like(q), lse, q, k, v, context.within(form_.window)};
    pass.run(saved.attention);
    if (!regrouping_) return saved.attention.out;

    Tensor mixed = pass.device.zeros(pass.dtype, saved.qkv.rows(), heads_ * head_size_);
    regrouping_->output.add_to_tokens(pass, context.cp, saved.attention.out, {&mixed, 1});
    return mixed;
}

// Fills dqkv with the gradient of q, k and v after RoPE. Each of the forward's exchanges becomes the other one.
void Attention::attend_backward(const Pass& pass, const Saved& saved, const Tensor& dqkv, const Tensor& dmixed) const {
    if (!regrouping_) {
        const auto [dq, dk, dv] = split(dqkv, dqkv);
        return pass.run(AttentionBackward{dq, dk, dv, dmixed, saved.attention});
    }
    const Split& cp = (pass.batch.*context_).cp;
    const Tensor dregrouped =
        pass.empty(cp.cuts.total(), (regrouping_->heads + 2 * regrouping_->key_heads) * head_size_);
    const auto [dq, dk, dv] = split_regrouped(dregrouped);
    pass.run(AttentionBackward{dq, dk, dv, regrouping_->output.to_heads(pass, cp, {&dmixed, 1}), saved.attention});
    regrouping_->inputs.add_to_tokens(pass, cp, dregrouped, split(dqkv, dqkv));
}

// q and k are columns of the first tensor, and v of the second.
Attention::Heads Attention::split(const Tensor& qk, const Tensor& qkv, int64_t heads, int64_t key_heads) const {
    const int64_t q_width = heads * head_size_;
    const int64_t k_width = key_heads * head_size_;
    return {qk.slice_columns(0, q_width), qk.slice_columns(q_width, k_width),
            qkv.slice_columns(q_width + k_width, k_width)};
}

// Appends the new keys and values, and returns the new queries with all the keys and values so far.
Attention::Heads Attention::extend_cache(const Pass& pass, const GenerationCache& cache, const Heads& fresh) const {
    const int64_t width = fresh[1].columns();
    const Tensor& kept = cache.layers[layer_].keys_and_values;
    Heads all{fresh[0], kept.slice_columns(0, width), kept.slice_columns(width, width)};
    for (const int i : {1, 2}) pass.run(AddToRows{all[i], fresh[i], cache.new_rows});
    return all;
}

// --- The parameters, and which heads each rank has

namespace {

// This rank's rows of a matrix that makes `heads` heads.
Extent my_heads(const Scope& scope, int64_t heads, int64_t head_size) {
    return Cuts::even(heads, scope.tp().size())[scope.tp().index()].times(head_size);
}

// With a bias for each of the slices' rows, if the family has them.
Linear projections(const Scope& scope, const DecoderConfig& config, const std::vector<TensorSlice>& slices,
                   SplitBy split) {
    if (!config.qkv_bias) return {scope, slices, split};
    std::vector<TensorSlice> biases;
    for (const TensorSlice& slice : slices)
        biases.push_back(scope.at(module_of(slice.name)).bias(slice.shape[0]).only_rows(slice.rows));
    return {scope, slices, split, &(split == SplitBy::nothing ? scope : scope.split()).zeros(biases)};
}

std::vector<TensorSlice> key_and_value(const Scope& scope, const DecoderConfig& config) {
    const std::vector<int64_t> shape{config.key_heads * config.head_size, config.width};
    return {(scope / "k_proj").weight(shape), (scope / "v_proj").weight(shape)};
}

// In the checkpoint, a gated head has its query's rows and then its gate's. Here all the gates come first.
std::vector<TensorSlice> gate_and_query(const Scope& scope, const DecoderConfig& config) {
    const int64_t d = config.head_size;
    const TensorSlice q =
        (scope / "q_proj").weight({(config.gated_attention ? 2 : 1) * config.heads * d, config.width});
    if (!config.gated_attention) return {q.only_rows(my_heads(scope, config.heads, d))};
    const Extent heads = my_heads(scope, config.heads, 1);
    std::vector<TensorSlice> slices;
    for (const int64_t first : {d, int64_t{0}}) {
        for (int64_t head = heads.first; head < heads.end(); head++)
            slices.push_back(q.only_rows({2 * head * d + first, d}));
    }
    return slices;
}

Linear decoder_qkv(const Scope& scope, const DecoderConfig& config, bool only_q) {
    std::vector<TensorSlice> slices = gate_and_query(scope, config);
    for (const TensorSlice& slice : key_and_value(scope, config)) {
        if (!only_q) slices.push_back(slice.only_rows(my_heads(scope, config.key_heads, config.head_size)));
    }
    return projections(scope, config, slices, SplitBy::outputs);
}

// The checkpoint has all of q, then k, then v, in one tensor.
Linear vision_qkv(const Scope& scope, const VisionConfig& config) {
    const Extent mine = my_heads(scope, config.heads, config.width / config.heads);
    const auto thirds = [&](const TensorSlice& whole) {
        std::vector<TensorSlice> slices;
        for (const int third : {0, 1, 2})
            slices.push_back(whole.only_rows({third * config.width + mine.first, mine.count}));
        return slices;
    };
    const Param& bias = scope.split().zeros(thirds(scope.bias(3 * config.width)));
    return {scope, thirds(scope.weight({3 * config.width, config.width})), SplitBy::outputs, &bias};
}

}  // namespace

Attention::Attention(const Scope& scope, const DecoderConfig& config, int64_t layer)
    : context_(&MicroBatch::decoder),
      layer_(layer),
      form_(config.mixers[layer]),
      whole_keys_(config.key_heads % scope.tp().size() != 0),
      heads_(config.heads / scope.tp().size()),
      key_heads_(whole_keys_ ? config.key_heads : config.key_heads / scope.tp().size()),
      head_size_(config.head_size),
      gate_width_(config.gated_attention ? heads_ * head_size_ : 0),
      qkv_(decoder_qkv(scope, config, whole_keys_)),
      out_(scope / "o_proj", config.width, config.heads * head_size_, my_heads(scope, config.heads, head_size_), false),
      q_norm_(config.qk_norm ? &norm_weight(scope / "q_norm", config, head_size_) : nullptr),
      k_norm_(config.qk_norm ? &norm_weight(scope / "k_norm", config, head_size_) : nullptr),
      norm_eps_(config.norm_eps),
      norm_offset_(norm_offset(config)) {
    if (whole_keys_) qkv_.append(projections(scope, config, key_and_value(scope, config), SplitBy::nothing));
    if (whole_keys_ || scope.mesh().cp().size() > 1) regrouping_ = plan_regrouping(scope, config);
}

Attention::Attention(const Scope& scope, const VisionConfig& config)
    : context_(&MicroBatch::vision),
      heads_(config.heads / scope.tp().size()),
      key_heads_(heads_),
      head_size_(config.width / config.heads),
      qkv_(vision_qkv(scope / "qkv", config)),
      out_(scope / "proj", config.width, config.width, my_heads(scope, config.heads, head_size_), true) {}

// A rank's queries may use only part of a key head's group, or parts of two. So key heads are repeated until each
// serves a number of queries that divides both a group and a rank's share.
Attention::Regrouping Attention::plan_regrouping(const Scope& scope, const DecoderConfig& config) const {
    const int members = scope.mesh().cp().size();
    const int64_t heads = heads_ / members;
    const int64_t group = config.heads / config.key_heads;
    const int64_t served = std::gcd(group, heads);
    const int64_t first_query = whole_keys_ ? scope.tp().index() * heads_ : 0;  // as the key heads at hand count them

    Regrouping plan{heads, heads / served, HeadExchange(members), HeadExchange(members)};
    for (int member = 0; member < members; member++) {
        const Extent queries{member * heads, heads};
        plan.output.give(member, 0, queries.times(head_size_));
        plan.inputs.give(member, 0, queries.times(head_size_));
        for (const int tensor : {1, 2}) {
            for (int64_t query = queries.first; query < queries.end(); query += served)
                plan.inputs.give(member, tensor, Extent{(first_query + query) / group, 1}.times(head_size_));
        }
    }
    return plan;
}

}  // namespace titanite
