// How a recommender's features meet. Each of T samples has a dense vector and F pooled ones, all of D numbers.
#pragma once

#include "kernels/op.h"

namespace titanite {

// Where the pair i < j of `count` vectors stands, when the pairs are ordered by i and then by j.
constexpr int64_t pair_number(int64_t i, int64_t j, int64_t count) { return i * (2 * count - i - 1) / 2 + j - i - 1; }

// DLRM's. With x[0] the dense vector and x[1] to x[F] the pooled ones, out = x[0], then x[i] · x[j] for each i < j.
struct DotInteraction {
    Tensor out;     // (T, D + F (F + 1) / 2)
    Tensor dense;   // (T, D)
    Tensor pooled;  // (T, F D)

    int64_t vectors() const { return 1 + pooled.columns() / dense.columns(); }
    int64_t pairs() const { return vectors() * (vectors() - 1) / 2; }

    OpInfo describe() const {
        EXPECT(pooled.has_shape(dense.rows(), (vectors() - 1) * dense.columns()) && pooled.dtype() == dense.dtype());
        EXPECT(out.has_shape(dense.rows(), dense.columns() + pairs()) && out.dtype() == dense.dtype());
        return {"dot_interaction", reads(dense, pooled), writes(out), 2 * pairs() * dense.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// x[i] has slope x[j] in the product of the two, so dx[i] = the sum over j ≠ i of dy[pair of i and j] x[j].
// dx[0] also gets dy's first D columns.
struct DotInteractionBackward {
    Tensor ddense;
    Tensor dpooled;
    Tensor dy;
    Tensor dense;
    Tensor pooled;

    OpInfo describe() const {
        EXPECT(ddense.like(dense) && dpooled.like(pooled));
        return {"dot_interaction_backward", reads(dy, dense, pooled), writes(ddense, dpooled),
                2 * DotInteraction{dy, dense, pooled}.describe().flops};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// The end of one of DCNv2's layers: y = x0 * u + x
struct CrossForward {
    Tensor y;  // (T, C), as are the others
    Tensor x0;
    Tensor u;
    Tensor x;

    OpInfo describe() const {
        EXPECT(y.like(x0) && y.like(u) && y.like(x));
        return {"cross", reads(x0, u, x), writes(y), 2 * y.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// du = dy * x0        dx0 += dy * u, since every layer uses x0        dx is dy itself
struct CrossBackward {
    Tensor du;
    Tensor dx0;
    Tensor dy;
    Tensor x0;
    Tensor u;

    OpInfo describe() const {
        EXPECT(du.like(dy) && dx0.like(dy) && x0.like(dy) && u.like(dy));
        return {"cross_backward", reads(dx0, dy, x0, u), writes(du, dx0), 3 * dy.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
