// The router's balancing loss, which grows when a sample's tokens crowd onto a few experts. It is computed for each
// sample alone, so it does not depend on how samples are packed or shared out.
#pragma once

#include "kernels/op.h"

namespace titanite {

// counts[s, e] = how often the tokens of sample s chose expert e
struct CountChoices {
    Tensor counts;   // (S, E) fp32
    Tensor experts;  // (T, k) int32
    Tensor offsets;  // (S + 1) int32, from 0 to T: sample s has the tokens from [s] up to [s + 1], perhaps none

    OpInfo describe() const {
        EXPECT(offsets.size() == counts.rows() + 1 && experts.contiguous());
        return {"count_choices", reads(experts, offsets), writes(counts), experts.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// With p = softmax(logits[t]), s the token's sample, n = sum(counts[s]) / per_token its length, and f = counts[s] / n:
//     losses[t] = E * sum(f * p)
// Counts have no slope, so f is a constant and dp = E * f. The softmax's backward (derived in attention.h) is
// p * (dp - sum(p * dp)), and here that sum is the loss itself:
//     dlogits[t] += gradient_scale * p * (E * f - losses[t])
struct BalanceLoss {
    Tensor losses;      // (T, 1) fp32
    Tensor dlogits;     // optional (T, E), fp32 or bf16
    Tensor logits;      // (T, E) fp32
    Tensor counts;      // (S, E) fp32, of whole samples: other ranks may hold some of their tokens
    Tensor offsets;     // as in CountChoices
    int64_t per_token;  // k
    float gradient_scale;

    OpInfo describe() const {
        EXPECT(losses.has_shape(logits.rows(), 1) && counts.has_shape(offsets.size() - 1, logits.columns()));
        EXPECT((!dlogits || dlogits.has_shape(logits.rows(), logits.columns())) && per_token > 0);
        return {"balance_loss", reads(dlogits, logits, counts, offsets), writes(losses, dlogits), 10 * logits.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
