// Mixture of experts: sorting the tokens' choices by expert, so that each expert's rows lie together, and summing the
// results. No token is dropped, and no size depends on the choices, so the host never needs to see them.
//
// A choice's place in the sorted order is its slot. Under expert parallelism a rank has only some of the experts, and
// a choice of any other has no slot. The sorted tensors then have room for the most that could come, of which the last
// rows stay unused and cost no time.
#pragma once

#include "kernels/op.h"

namespace titanite {

// A stable counting sort, of the choices that fall on the E experts from `first_expert` on.
struct SortByExpert {
    Tensor offsets;  // (E + 1) int32: the e-th of them has the slots from [e] up to [e + 1]
    Tensor slots;    // (T, k) int32: each choice's slot, or -1
    Tensor experts;  // (T, k) int32
    int32_t first_expert = 0;

    OpInfo describe() const {
        EXPECT(slots.like(experts));
        return {"sort_by_expert", reads(experts), writes(offsets, slots), 0};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// What the next four share.
struct Slots {
    Tensor of;               // (T, k) int32, from SortByExpert
    int64_t spare_rows = 0;  // see GroupedMatmul

    int64_t used_size(const Tensor& sorted) const { return (sorted.rows() - spare_rows) * sorted.columns(); }
    int64_t spare_bytes(const Tensor& sorted) const { return spare_rows * sorted.columns() * size_of(sorted.dtype()); }
};

// sorted[slots[t, j]] = x[t]
struct Dispatch {
    Tensor sorted;  // (R, H)
    Tensor x;       // (T, H)
    Slots slots;

    OpInfo describe() const {
        EXPECT(x.rows() == slots.of.rows() && sorted.columns() == x.columns() && sorted.dtype() == x.dtype());
        return OpInfo{"dispatch", reads(x, slots.of), writes(sorted), 0}.leaving(slots.spare_bytes(sorted));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// out[t] = the sum over j of sorted[slots[t, j]]
// The backward of copying is a sum, and that of a sum is copying. So this and Dispatch are each other's backward.
struct Combine {
    Tensor out;     // (T, H)
    Tensor sorted;  // (R, H)
    Slots slots;

    OpInfo describe() const {
        Dispatch{sorted, out, slots}.describe();
        return OpInfo{"combine", reads(sorted, slots.of), writes(out), slots.used_size(sorted)}.leaving(
            slots.spare_bytes(sorted));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// With s = slots[t, j]:  hidden[s] = weights[t, j] * silu(gate[s]) * up[s]
// The router's weight scales an expert's result. The down projection is linear, so it can scale that one's input
// instead, and then the backward needs none of the results.
struct ExpertSwiglu {
    Tensor hidden;   // (R, I)
    Tensor gate_up;  // (R, 2 I)
    Tensor weights;  // (T, k) fp32
    Slots slots;

    OpInfo describe() const {
        EXPECT(gate_up.has_shape(hidden.rows(), 2 * hidden.columns()));
        EXPECT(weights.has_shape(slots.of.rows(), slots.of.columns()));
        return OpInfo{"expert_swiglu", reads(gate_up, weights, slots.of), writes(hidden), 6 * slots.used_size(hidden)}
            .leaving(3 * slots.spare_bytes(hidden));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// dgate_up is SwiGLU's backward (activation.h) of weights[t, j] * dhidden[s]. A weight is one number that multiplies a
// whole row, so
//     dweights[t, j] = sum(dhidden[s] * silu(gate[s]) * up[s]), or 0 without a slot
// On its way this makes the forward's `hidden` again, for the down projection's gradient.
struct ExpertSwigluBackward {
    Tensor dgate_up;  // (R, 2 I)
    Tensor dweights;  // (T, k) fp32
    Tensor dhidden;   // (R, I); may be `hidden`
    ExpertSwiglu forward;

    OpInfo describe() const {
        const auto& [hidden, gate_up, weights, slots] = forward;
        EXPECT(dgate_up.like(gate_up) && dweights.like(weights) && dhidden.like(hidden));
        return OpInfo{"expert_swiglu_backward", reads(dhidden, gate_up, weights, slots.of),
                      writes(dgate_up, dweights, hidden), 3 * forward.describe().flops}
            .leaving(6 * slots.spare_bytes(hidden));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
