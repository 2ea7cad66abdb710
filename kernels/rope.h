// Rotary position embedding, fused with the RMSNorm that Qwen applies to each query and key head before it.
//
// A head of size d is d/2 pairs (j, j + d/2), and pair j turns by position * frequency[j]. A token can have several
// positions, and each pair follows one of them. That covers plain RoPE (one position), the decoder's M-RoPE (time,
// row, column) and the ViT's 2-D RoPE (row, column).
//
// With partial RoPE, a head has some more columns after those d. They are normalised with the rest, and do not turn.
#pragma once

#include "kernels/op.h"

namespace titanite {

// The cosines and sines, which all layers share.
struct RopeTable {
    Tensor table;        // (T, d) fp32: d/2 cosines, then d/2 sines
    Tensor positions;    // (T, axes) int32
    Tensor frequencies;  // (d/2) fp32
    Tensor axes;         // (d/2) int32: the column of `positions` that each pair follows

    OpInfo describe() const {
        EXPECT(table.has_shape(positions.rows(), 2 * frequencies.size()) && axes.size() == frequencies.size());
        return {"rope_table", reads(positions, frequencies, axes), writes(table), table.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// For each head: n = rmsnorm(x) * weight, then (a, b) -> (a cos - b sin, b cos + a sin) for each pair of n.
struct RopeForward {
    Tensor out;       // (T, (Hq + Hk) d)
    Tensor qk;        // (T, (Hq + Hk) d): query heads, then key heads
    Tensor table;     // (T, d)
    Tensor q_weight;  // optional (d); without the two there is no norm
    Tensor k_weight;  // optional (d)
    int64_t query_heads;
    float eps;
    int64_t unturned = 0;  // columns at the end of each head
    float offset = 0;      // added to both weights: see norm.h

    int64_t head_size() const { return table.columns() + unturned; }

    OpInfo describe() const {
        EXPECT(out.like(qk) && table.rows() == qk.rows() && qk.columns() % head_size() == 0 && unturned % 2 == 0);
        EXPECT(q_weight.like(k_weight) && (!q_weight || q_weight.size() == head_size()));
        return {"rope", reads(qk, table, q_weight, k_weight), writes(out), 7 * out.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// A pair (a, b) became (u, v) = (a cos - b sin, b cos + a sin). The angles depend only on positions, so
//     da = du cos + dv sin        db = dv cos - du sin
// which is the opposite rotation. That is the gradient of n, and so the dy of RMSNorm's backward (derived in norm.h),
// with a head as its row. All query heads share q_weight, so dq_weight sums over tokens and heads; dk_weight likewise.
struct RopeBackward {
    Tensor dqk;        // (T, (Hq + Hk) d): the gradient of `out`, replaced by that of `qk`
    Tensor dq_weight;  // optional (d)
    Tensor dk_weight;  // optional (d)
    Tensor qk;
    Tensor table;
    Tensor q_weight;
    Tensor k_weight;
    int64_t query_heads;
    float eps;
    int64_t unturned = 0;
    float offset = 0;

    RopeForward forward() const { return {dqk, qk, table, q_weight, k_weight, query_heads, eps, unturned, offset}; }

    OpInfo describe() const {
        forward().describe();
        EXPECT(dq_weight.size() == q_weight.size() && dk_weight.size() == k_weight.size());
        return OpInfo{"rope_backward", reads(dqk, qk, table, q_weight, k_weight, dq_weight, dk_weight),
                      writes(dqk, dq_weight, dk_weight), 14 * qk.size()}
            .in_launches(q_weight ? 2 : 1);
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
