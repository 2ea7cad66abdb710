// The gated delta rule, over sequences that are packed end to end. Each value head has a state S, of (dk, dv), which
// maps keys to values. It starts at 0, and for each token in turn it fades, is corrected at one key, and is read:
//
//     S = exp(g) S        u = β (v - k S)        S += kᵀ u        out = q S / sqrt(dk)
//
// Value head h uses query and key head h / (Hv / Hk).
//
// That is one small step after another. To make matmuls of it, take a chunk of 64 tokens as the rows of Q, K and V,
// with S the state that enters it. Let c be g's running sum in the chunk. Then these are how much is left
//
//     of token j at token i:  D[i, j] = exp(c[i] - c[j]), and 0 for j > i
//     of S at token i:        e[i] = exp(c[i])
//     of token j at the end:  f[j] = exp(c[last] - c[j])
//
// The state that token i meets is e[i] S plus D[i, j] k[j]ᵀ u[j] for each earlier j. Putting that into u's formula
// gives a triangular system, (I + β (K Kᵀ * D, below the diagonal)) U = β (V - e K S), whose matrix does not depend on
// S. With W for its inverse times β, P for Q Kᵀ * D, vectors scaling rows, and 1 / sqrt(dk) counted into Q:
//
//     U = W (V - e K S)        out = e Q S + P U        S' = e[last] S + Kᵀ (f U)
//
// No exponent is positive, so nothing can overflow.
#pragma once

#include <cmath>

#include "core/extent.h"
#include "kernels/op.h"

namespace titanite {

// The two gates, both as logarithms:  g = -exp(a_log) * softplus(a + dt_bias),  log β = log sigmoid(b) = -softplus(-b)
struct DeltaGatesForward {
    Tensor gates;    // (T, 2 Hv) fp32: each head's g, then each head's log β
    Tensor a;        // (T, Hv)
    Tensor b;        // (T, Hv)
    Tensor a_log;    // (Hv)
    Tensor dt_bias;  // (Hv)

    OpInfo describe() const {
        EXPECT(gates.has_shape(a.rows(), 2 * a.columns()) && b.like(a));
        EXPECT(a_log.size() == a.columns() && dt_bias.like(a_log));
        return {"delta_gates", reads(a, b, a_log, dt_bias), writes(gates), 10 * gates.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// The slope of softplus is the sigmoid, so  da = -dg * exp(a_log) * sigmoid(a + dt_bias)  and  db = dlogβ *
// sigmoid(-b). dt_bias gets the sum of da over the tokens, and a_log that of dg * g.
struct DeltaGatesBackward {
    Tensor da;
    Tensor db;
    Tensor da_log;    // fp32, added to
    Tensor ddt_bias;  // likewise
    Tensor dgates;
    DeltaGatesForward forward;

    OpInfo describe() const {
        const auto& [gates, a, b, a_log, dt_bias] = forward;
        EXPECT(da.like(a) && db.like(b) && dgates.like(gates));
        EXPECT(da_log.size() == a.columns() && ddt_bias.like(da_log));
        return {"delta_gates_backward", reads(dgates, gates, a, b, a_log, dt_bias, da_log, ddt_bias),
                writes(da, db, da_log, ddt_bias), 10 * gates.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

constexpr int delta_chunk = 64;
constexpr int64_t largest_gpu_delta_key = 128;

struct DeltaRuleInputs {
    Tensor q;        // (T, Hk dk)
    Tensor k;        // (T, Hk dk), each head of length at most 1
    Tensor v;        // (T, Hv dv)
    Tensor gates;    // (T, 2 Hv) fp32: g, then log β
    Tensor offsets;  // (sequences + 1) int32: sequence i has the rows from [i] up to [i + 1]
    int64_t key_heads;

    int64_t sequences() const { return offsets.size() - 1; }
    int64_t value_heads() const { return gates.columns() / 2; }
    int64_t key_size() const { return k.columns() / key_heads; }
    int64_t value_size() const { return v.columns() / value_heads(); }
    int64_t state_rows() const { return value_heads() * key_size(); }  // of all the heads' states, one below the other
    float scale() const { return 1 / std::sqrt(static_cast<float>(key_size())); }

    // Sequence i's chunks have the slots from offsets[i] / 64 + i on. That leaves at most one to spare after each, and
    // lets the host count them without knowing the offsets.
    int64_t chunk_slots() const { return q.rows() == 0 ? 0 : q.rows() / delta_chunk + sequences(); }

    // Of the token-by-token form, which has three matmuls with the state.
    int64_t flops() const { return 6 * key_size() * v.size(); }
    // A GPU keeps W and P, a row of each for each token and head, and two more numbers.
    int64_t chunk_matrices_bytes() const {
        return 2 * round_up(q.rows() * value_heads() * delta_chunk * size_of(q.dtype()), Arena::alignment) +
               round_up(gates.bytes(), Arena::alignment);
    }
};

struct DeltaRuleForward {
    Tensor out;      // (T, Hv dv)
    Tensor states;   // (chunk_slots Hv dk, dv): the state that enters each chunk, which is all that the backward needs
    Tensor carried;  // optional (sequences Hv dk, dv) fp32, for generation: the states to start from, and then the last
    DeltaRuleInputs in;

    OpInfo describe() const {
        EXPECT(out.like(in.v) && in.q.like(in.k) && in.q.rows() == out.rows() && in.gates.rows() == out.rows());
        EXPECT(in.value_heads() % in.key_heads == 0);
        EXPECT(states.has_shape(in.chunk_slots() * in.state_rows(), in.value_size()));
        EXPECT(!carried || carried.has_shape(in.sequences() * in.state_rows(), in.value_size()));
        return {"delta_rule",
                reads(in.q, in.k, in.v, in.gates, in.offsets, carried),
                writes(out, states, carried),
                in.flops(),
                true,
                in.chunk_matrices_bytes(),
                3};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// The chunks go by from last to first, and hand on dS, which starts at 0. With U computed again from the chunk's S:
//
//     dV = Wᵀ (Pᵀ dout + f K dS')            dS = e[last] dS' + Qᵀ (e dout) - Kᵀ (e dV)
//
// The gradients of the two square matrices are M = dout Uᵀ * D for Q Kᵀ and, since an inverse's slope is
// -A⁻¹ dA A⁻¹, G = -dV Uᵀ * D below the diagonal for K Kᵀ. A key is used twice, to read the state and to write it:
//
//     dQ = e dout Sᵀ + M K        dK_read = G K - e dV Sᵀ        dK_write = Mᵀ Q + Gᵀ K + f U dS'ᵀ
//
// The gates need no more matmuls. β[i] multiplies just v[i] and k[i] where it reads. exp(c[i]) multiplies q[i] and k[i]
// where they read, divides k[i] where it writes, and at the last token multiplies all of S'. So, with · for a row's
// dot:
//
//     dlogβ = dV · V + dK_read · K        dc = dQ · Q + dK_read · K - dK_write · K, and dc[last] += sum(dS' * S')
//
// g[i] is in c[i] and every later one, so dg is dc's running sum from the end.
struct DeltaRuleBackward {
    Tensor dq;
    Tensor dk;
    Tensor dv;
    Tensor dgates;
    Tensor dout;
    Tensor states;
    DeltaRuleInputs in;

    OpInfo describe() const {
        DeltaRuleForward{dout, states, {}, in}.describe();
        EXPECT(dq.like(in.q) && dk.like(in.k) && dv.like(in.v) && dgates.like(in.gates));
        const int64_t u_and_dstates =
            round_up(dv.bytes(), Arena::alignment) + round_up(states.bytes(), Arena::alignment);
        return {"delta_rule_backward",
                reads(dout, states, in.q, in.k, in.v, in.gates, in.offsets),
                writes(dq, dk, dv, dgates),
                2 * in.flops(),
                true,
                in.chunk_matrices_bytes() + u_and_dstates,
                5};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
