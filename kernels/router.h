// Mixture of experts: choosing k of E experts for each token. dispatch.h takes the tokens to them.
#pragma once

#include "kernels/op.h"

namespace titanite {

// p = softmax(logits). Keeps the k largest, the lower expert winning a tie, and with `normalize` divides them by
// their sum.
struct RouterForward {
    Tensor weights;  // (T, k) fp32
    Tensor experts;  // (T, k) int32
    Tensor logits;   // (T, E) fp32
    bool normalize;

    OpInfo describe() const {
        EXPECT(weights.has_shape(logits.rows(), experts.columns()) && experts.rows() == logits.rows());
        EXPECT(experts.columns() <= logits.columns());
        return {"router", reads(logits), writes(weights, experts), 4 * logits.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// A small change to the logits leaves the choice as it is, so only the weights have a slope: dp is dweights at the
// chosen experts and 0 at the others. The softmax's backward (derived in attention.h) is then
//     dlogits = p * (dp - sum(p * dp)),  where  sum(p * dp) = sum(weights * dweights)
// Dividing by the chosen weights' sum cancels the softmax's denominator, and leaves a softmax over the chosen logits
// alone. So with `normalize` the formula is the same, with p the weights at the chosen experts and 0 at the others.
struct RouterBackward {
    Tensor dlogits;   // (T, E)
    Tensor dweights;  // (T, k) fp32
    RouterForward forward;

    OpInfo describe() const {
        EXPECT(dlogits.has_shape(forward.logits.rows(), forward.logits.columns()) && dweights.like(forward.weights));
        return {"router_backward", reads(dweights, forward.weights, forward.experts, forward.logits), writes(dlogits),
                6 * dlogits.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
