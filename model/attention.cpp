#include "model/attention.h"

#include "kernels/rope.h"

namespace titanite {

Attention::Attention(const Scope& scope, const DecoderConfig& config, int64_t layer)
    : context_(&MicroBatch::decoder),
      layer_(layer),
      heads_(config.heads),
      key_heads_(config.key_heads),
      head_size_(config.head_size),
      qkv_(scope.random({(scope / "q_proj").weight({heads_ * head_size_, config.width}),
                         (scope / "k_proj").weight({key_heads_ * head_size_, config.width}),
                         (scope / "v_proj").weight({key_heads_ * head_size_, config.width})})),
      out_(scope / "o_proj", config.width, heads_ * head_size_, false),
      q_norm_(config.qk_norm ? &(scope / "q_norm").ones(head_size_) : nullptr),
      k_norm_(config.qk_norm ? &(scope / "k_norm").ones(head_size_) : nullptr),
      norm_eps_(config.norm_eps) {}

Attention::Attention(const Scope& scope, const VisionConfig& config)
    : context_(&MicroBatch::vision),
      heads_(config.heads),
      key_heads_(config.heads),
      head_size_(config.width / config.heads),
      qkv_(scope / "qkv", 3 * config.width, config.width, true),
      out_(scope / "proj", config.width, config.width, true) {}

Tensor Attention::forward(const Pass& pass, Saved& saved, const Tensor& x) const {  // x: (T, H)
    const AttentionContext& context = pass.batch.*context_;
    saved.x = x;
    saved.qkv = qkv_.forward(pass, x);  // (T, (Hq + 2 Hk) d)

    const Tensor qk = queries_and_keys(saved.qkv);
    const Tensor rotated = pass.device.empty_like(qk);  // (T, (Hq + Hk) d)
    pass.run(RopeForward{rotated, qk, context.rope_table, weight_of(q_norm_), weight_of(k_norm_), heads_, norm_eps_});
    Heads heads = split(rotated, saved.qkv);
    if (context.cache != nullptr) heads = extend_cache(pass, *context.cache, heads);

    const Tensor mixed = pass.device.empty_like(heads.q);  // (T, Hq d)
    const Tensor lse = pass.device.empty(DType::fp32, x.rows(), heads_);
    saved.attention = {mixed, lse, heads.q, heads.k, heads.v, context.sequences};
    pass.run(saved.attention);
    return out_.forward(pass, mixed);
}

Tensor Attention::backward(const Pass& pass, const Saved& saved, const Tensor& dy) const {
    const Tensor dmixed = out_.backward(pass, saved.attention.out, dy);

    const Tensor dqkv = pass.device.empty_like(saved.qkv);
    const Heads dheads = split(dqkv, dqkv);
    pass.run(AttentionBackward{dheads.q, dheads.k, dheads.v, dmixed, saved.attention});

    pass.run(RopeBackward{queries_and_keys(dqkv), gradient_of(q_norm_), gradient_of(k_norm_),
                          queries_and_keys(saved.qkv), (pass.batch.*context_).rope_table, weight_of(q_norm_),
                          weight_of(k_norm_), heads_, norm_eps_});
    return qkv_.backward(pass, saved.x, dqkv);
}

// q and k are columns of the first tensor, and v of the second.
Attention::Heads Attention::split(const Tensor& qk, const Tensor& qkv) const {
    const int64_t q_width = heads_ * head_size_;
    const int64_t k_width = key_heads_ * head_size_;
    return {qk.slice_columns(0, q_width), qk.slice_columns(q_width, k_width),
            qkv.slice_columns(q_width + k_width, k_width)};
}

// Appends the new keys and values, and returns the new queries with all the keys and values so far.
Attention::Heads Attention::extend_cache(const Pass& pass, const KvCache& cache, const Heads& fresh) const {
    const int64_t count = fresh.k.rows();
    const int64_t width = fresh.k.columns();
    const Tensor filled = cache.layers[layer_].slice_rows(0, cache.length + count);
    Heads all{fresh.q, filled.slice_columns(0, width), filled.slice_columns(width, width)};
    pass.run(Copy{all.k.slice_rows(cache.length, count), fresh.k});
    pass.run(Copy{all.v.slice_rows(cache.length, count), fresh.v});
    return all;
}

}  // namespace titanite
