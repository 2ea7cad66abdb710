// Attention over sequences that are packed end to end. The score matrix is never stored.
//
//     s = q kᵀ / sqrt(d)        p = softmax(s)        out = p v
//
// Query head h uses key and value head h / (Hq / Hk). Under a causal mask the last query of a sequence sees all its
// keys, the one before it one fewer, and so on; so there can be more keys than queries, as there are with a KV cache.
#pragma once

#include "kernels/op.h"

namespace titanite {

constexpr int64_t largest_gpu_head = 256;

struct Sequences {
    Tensor query_offsets;  // (count + 1) int32: sequence i has the rows from [i] up to [i + 1]
    Tensor key_offsets;    // likewise
    bool causal = false;
    // The offsets are on the device, so the host keeps what it needs to know about them.
    int64_t longest = 0;  // the most keys in any sequence
    int64_t pairs = 0;    // how many (query, key) pairs the mask lets through
    int64_t window = 0;   // a causal query sees only so many keys, the last that it could; 0 for all

    int64_t count() const { return query_offsets.size() - 1; }
};

struct AttentionForward {
    Tensor out;  // (Tq, Hq d)
    Tensor lse;  // (Tq, Hq) fp32: log(sum(exp(s))) of each row, from which the backward pass gets p again
    Tensor q;    // (Tq, Hq d)
    Tensor k;    // (Tk, Hk d)
    Tensor v;    // (Tk, Hk d)
    Sequences sequences;

    int64_t heads() const { return lse.columns(); }
    int64_t head_size() const { return q.columns() / heads(); }
    int64_t key_heads() const { return k.columns() / head_size(); }

    OpInfo describe() const {
        EXPECT(out.like(q) && k.like(v) && lse.rows() == q.rows() && heads() % key_heads() == 0);
        return {"attention",
                reads(q, k, v, sequences.query_offsets, sequences.key_offsets),
                writes(out, lse),
                4 * sequences.pairs * q.columns(),
                true,
                gpu_scratch_bytes(),
                gpu_launches()};
    }
    int64_t gpu_scratch_bytes() const;  // in cudnn_layout.cpp, as is the next
    int gpu_launches() const;
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// The three forward formulas, taken backwards. The first and last are matmuls, as in matmul.h.
//     out = p v:             dv = pᵀ dout,  dp = dout vᵀ
//     p = softmax(s):        in a row, ∂p[i]/∂s[j] = p[i] * ([i = j] - p[j]),  so  ds = p * (dp - rowsum(p * dp))
//     s = q kᵀ / sqrt(d):    dq = ds k / sqrt(d),  dk = dsᵀ q / sqrt(d)
// Neither p nor dp is needed whole. A tile of p is exp(s - lse), with s computed again. And
//     rowsum(p * dp) = rowsum(p * (dout vᵀ)) = rowsum(dout * (p v)) = rowsum(dout * out)
// is known before any score is. Where the mask hides a key, p is 0 and so is ds. A key and value head gets the sum of
// the gradients from all the query heads that use it.
struct AttentionBackward {
    Tensor dq;
    Tensor dk;
    Tensor dv;
    Tensor dout;
    AttentionForward forward;

    OpInfo describe() const {
        const auto& [out, lse, q, k, v, sequences] = forward;
        EXPECT(dq.like(q) && dk.like(k) && dv.like(v) && dout.like(out));
        return {"attention_backward",
                reads(dout, out, lse, q, k, v, sequences.query_offsets, sequences.key_offsets),
                writes(dq, dk, dv),
                2 * forward.describe().flops,
                true,
                gpu_scratch_bytes(),
                gpu_launches()};
    }
    int64_t gpu_scratch_bytes() const;  // in cudnn_layout.cpp, as is the next
    int gpu_launches() const;
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
