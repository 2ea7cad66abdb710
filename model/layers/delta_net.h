// Qwen3.5's gated delta net: linear attention, in which a state of fixed size takes the place of all earlier keys and
// values.
//
//     z, p, a, b = x w_inᵀ                 dx = (dz, dp, da, db) w_in
//     q, k, v = silu(conv(p))              dp = conv'(dq, dk, dv)                  kernels/conv.h
//     q, k = each head over its length     dq, dk = norm'(dq, dk)                  kernels/head_norm.h
//     gates = decay(a), beta(b)            da, db = gates'(dgates)                 kernels/delta_rule.h
//     mixed = delta_rule(q, k, v, gates)   dq, dk, dv, dgates = rule'(dmixed)
//     gated = rmsnorm(mixed) * silu(z)     dmixed, dz = norm'(dgated)              kernels/head_norm.h
//     y = gated w_outᵀ                     dgated = dy w_out
//
// The right column is the backward pass, read from the bottom up. Each sample starts with a state of zeros, and with
// zeros before it for the convolution.
//
// Heads never meet between the two matmuls. So tensor parallelism gives a rank some key heads with their value heads,
// and context parallelism shares those out further for the second line to the fifth: see head_exchange.h.
#pragma once

#include "kernels/delta_rule.h"
#include "model/config/config.h"
#include "model/layers/head_exchange.h"
#include "model/layers/tensor_parallel.h"
#include "model/layers/token_mixer.h"

namespace titanite {

class DeltaNet final : public TokenMixer {
public:
    DeltaNet(const Scope& scope, const DecoderConfig& config, int64_t layer);

    Tensor forward(const Pass& pass, std::any& saved, const Tensor& x) const override;
    Tensor backward(const Pass& pass, const std::any& saved, const Tensor& x, const Tensor& dy) const override;

private:
    struct Saved;
    struct Columns;

    Tensor convolve(const Pass& pass, const Tensor& p) const;
    Tensor unit_heads(const Pass& pass, const Tensor& qkv) const;
    Tensor gated_norm(const Pass& pass, const Saved& saved) const;
    DeltaRuleInputs rule_inputs(const Pass& pass, const Tensor& qk, const Tensor& qkv, const Tensor& gates) const;

    Tensor mix(const Pass& pass, Saved& saved) const;
    void mix_backward(const Pass& pass, const Saved& saved, const Tensor& dinputs, const Tensor& dmixed) const;

    // The rows of a parameter, or of its gradient, that belong to the heads which this rank mixes.
    Tensor mine(const Tensor& rows) const;
    void plan_exchanges();

    int64_t layer_;
    Group& cp_;
    DeltaNetConfig made_;   // the heads that this rank's matmuls make
    DeltaNetConfig mixed_;  // and those that it mixes
    float norm_eps_;
    ColumnParallelLinear in_;
    const Param& conv_;
    const Param& a_log_;
    const Param& dt_bias_;
    const Param& norm_;
    RowParallelLinear out_;
    HeadExchange inputs_exchange_;
    HeadExchange output_exchange_;
};

}  // namespace titanite
