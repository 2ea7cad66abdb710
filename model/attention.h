// Self-attention, for the decoder and the ViT alike: one product for q, k and v, RoPE, attention, and a product out.
#pragma once

#include "model/config.h"
#include "model/linear.h"
#include "model/micro_batch.h"

namespace titanite {

class Attention {
public:
    Attention(const Scope& scope, const DecoderConfig& config, int64_t layer);
    Attention(const Scope& scope, const VisionConfig& config);

    struct Saved {
        Tensor x;
        Tensor qkv;  // before the norm and RoPE
        AttentionForward attention;
    };
    Tensor forward(const Pass& pass, Saved& saved, const Tensor& x) const;
    Tensor backward(const Pass& pass, const Saved& saved, const Tensor& dy) const;

private:
    struct Heads {
        Tensor q, k, v;
    };
    Tensor queries_and_keys(const Tensor& qkv) const {
        return qkv.slice_columns(0, (heads_ + key_heads_) * head_size_);
    }
    Heads split(const Tensor& qk, const Tensor& qkv) const;
    Heads extend_cache(const Pass& pass, const KvCache& cache, const Heads& fresh) const;

    AttentionContext MicroBatch::*context_;
    int64_t layer_ = 0;
    int64_t heads_;
    int64_t key_heads_;
    int64_t head_size_;
    Linear qkv_;
    Linear out_;
    const Param* q_norm_ = nullptr;
    const Param* k_norm_ = nullptr;
    float norm_eps_ = 0;
};

}  // namespace titanite
