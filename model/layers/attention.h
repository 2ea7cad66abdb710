// Self-attention, for the decoder and the ViT alike. The decoder's is causal, with grouped queries (GQA).
//
//     qkv = x w_qkvᵀ                       dx = dqkv w_qkv
//     q, k = rope(norm(q, k))              dq, dk = norm'(rope'(dq, dk))          kernels/rope.h
//     mixed = softmax(q kᵀ / sqrt(d)) v    dq, dk, dv = attention'(dmixed)        kernels/attention.h
//     y = mixed w_outᵀ                     dmixed = dy w_out
//
// The right column is the backward pass, read from the bottom up. Each matmul also gives its matrix a gradient. In
// gated attention the first line also makes a gate, and the last takes mixed * sigmoid(gate): see kernels/gate.h.
//
// Under tensor parallelism a rank has some of the heads. If the key heads do not divide among the ranks, each makes
// them all, in a matmul of their own, and picks those that its queries use. Context parallelism then shares out a
// rank's heads further, for the third line only: see head_exchange.h.
#pragma once

#include <optional>

#include "kernels/rope.h"
#include "model/config/config.h"
#include "model/layers/head_exchange.h"
#include "model/layers/tensor_parallel.h"
#include "model/layers/token_mixer.h"
#include "model/micro_batch.h"

namespace titanite {

class Attention final : public TokenMixer {
public:
    Attention(const Scope& scope, const DecoderConfig& config, int64_t layer);
    Attention(const Scope& scope, const VisionConfig& config);

    Tensor forward(const Pass& pass, std::any& saved, const Tensor& x) const override;
    Tensor backward(const Pass& pass, const std::any& saved, const Tensor& x, const Tensor& dy) const override;

private:
    struct Saved {
        Tensor gate;                 // it has no columns unless attention is gated
        Tensor qkv;                  // before the norm and RoPE
        AttentionForward attention;  // with its q, k, v, result and logsumexp
        Tensor mixed;                // that result, by tokens again
    };
    using Heads = std::array<Tensor, 3>;  // q, k and v

    // Under context parallelism, or with whole keys, attention itself runs on other heads than the matmuls make.
    struct Regrouping {
        int64_t heads;
        int64_t key_heads;
        HeadExchange inputs;
        HeadExchange output;
    };
    Regrouping plan_regrouping(const Scope& scope, const DecoderConfig& config) const;

    Tensor queries_and_keys(const Tensor& qkv) const {
        return qkv.slice_columns(0, (heads_ + key_heads_) * head_size_);
    }
    Heads split(const Tensor& qk, const Tensor& qkv, int64_t heads, int64_t key_heads) const;
    Heads split(const Tensor& qk, const Tensor& qkv) const { return split(qk, qkv, heads_, key_heads_); }
    Heads split_regrouped(const Tensor& qkv) const {
        return split(qkv, qkv, regrouping_->heads, regrouping_->key_heads);
    }
    Heads extend_cache(const Pass& pass, const GenerationCache& cache, const Heads& fresh) const;

    RopeForward rope(const Pass& pass, const Tensor& out, const Tensor& qkv) const;
    Tensor gated(const Pass& pass, const Saved& saved) const;
    Tensor attend(const Pass& pass, Saved& saved, Heads heads) const;
    void attend_backward(const Pass& pass, const Saved& saved, const Tensor& dqkv, const Tensor& dmixed) const;

    AttentionContext MicroBatch::*context_;  // the decoder's or the ViT's
    int64_t layer_ = 0;
    MixerConfig form_;
    bool whole_keys_ = false;  // every rank of tp makes all the keys and values
    int64_t heads_;            // that this rank's matmuls make
    int64_t key_heads_;
    int64_t head_size_;
    int64_t gate_width_ = 0;
    ColumnParallelLinear qkv_;
    RowParallelLinear out_;
    const Param* q_norm_ = nullptr;
    const Param* k_norm_ = nullptr;
    float norm_eps_ = 0;
    float norm_offset_ = 0;
    std::optional<Regrouping> regrouping_;
};

}  // namespace titanite
