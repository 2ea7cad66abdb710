// Mixture of experts: choosing k of E experts for each token, sorting the T k choices by expert, and mixing the
// results. No token is dropped, and no size depends on the choices, so the host never needs to see them.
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

// A stable counting sort. A choice's place in the sorted order is its slot.
struct SortByExpert {
    Tensor offsets;  // (E + 1) int32: expert e has the slots from [e] up to [e + 1]
    Tensor slots;    // (T, k) int32: each choice's slot
    Tensor tokens;   // (T k) int32: each slot's token
    Tensor experts;  // (T, k) int32

    OpInfo describe() const {
        EXPECT(slots.like(experts) && tokens.size() == experts.size());
        return {"sort_by_expert", reads(experts), writes(offsets, slots, tokens), 0};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// out[t] = base[t] + the sum over j of weights[t, j] * sorted[slots[t, j]]
// Without weights, this is the backward of gathering the tokens into their slots.
struct CombineForward {
    Tensor out;      // (T, H)
    Tensor sorted;   // (T k, H)
    Tensor slots;    // (T, k) int32
    Tensor weights;  // optional (T, k) fp32
    Tensor base;     // optional (T, H); may be out

    OpInfo describe() const {
        EXPECT(out.rows() == slots.rows() && sorted.has_shape(slots.size(), out.columns()));
        EXPECT((!weights || weights.has_shape(slots.rows(), slots.columns())) && (!base || base.like(out)));
        return {"combine", reads(sorted, slots, weights, base), writes(out), 2 * sorted.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// With s = slots[t, j], weights[t, j] and sorted[s] occur in just one term of the output, as a product in out[t].
// So each one's gradient is dy[t] times the other, summed over the columns for the weight, which is one number:
//     dsorted[s] = weights[t, j] * dy[t]        dweights[t, j] = sum(dy[t] * sorted[s])
struct CombineBackward {
    Tensor dsorted;   // (T k, H)
    Tensor dweights;  // (T, k) fp32
    Tensor dy;        // (T, H)
    Tensor sorted;
    Tensor slots;
    Tensor weights;

    OpInfo describe() const {
        CombineForward{dy, sorted, slots, weights}.describe();
        EXPECT(dsorted.like(sorted) && dweights.like(weights));
        return {"combine_backward", reads(dy, sorted, slots, weights), writes(dsorted, dweights), 3 * sorted.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
