// The optimizer's two passes over the gradients: their norm, then the update.
#pragma once

#include "kernels/op.h"

namespace titanite {

// out = the sum of x²
struct SumSquares {
    Tensor out;  // (1) fp32
    Tensor x;    // (N) fp32

    OpInfo describe() const {
        EXPECT(out.size() == 1 && x.contiguous());
        return OpInfo{"sum_squares", reads(x), writes(out), 2 * x.size()}.in_launches(2);
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// out = min(1, limit / (the gradient's norm + 1e-6)), or 1 if the limit is 0. If any of the squares is not finite, out
// is NaN, and so no update is made. The host therefore need not see the norm before it issues the update.
struct ClipFactor {
    Tensor out;      // (1) fp32
    Tensor squares;  // (N + 1) fp32: N sums that add up to the squared norm, then one more that need only be finite
    double limit;

    OpInfo describe() const {
        EXPECT(out.size() == 1 && squares.size() > 0 && squares.contiguous());
        return {"clip_factor", reads(squares), writes(out), squares.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// One step's numbers, worked out on the host in double precision.
struct AdamCoefficients {
    float one_minus_beta1;  // given so, since rounding beta first would lose most of this number's digits
    float one_minus_beta2;
    float eps;
    float step_size;   // lr / (1 - beta1^step)
    float correction;  // 1 / sqrt(1 - beta2^step)
    float decay;       // 1 - lr * weight_decay
};

// g = clip * gradient        m += (1 - beta1) (g - m)        v += (1 - beta2) (g² - v)
// master = decay * master - step_size * m / (correction * sqrt(v) + eps)
// The same pass rounds the new weights to bf16.
// If clip is NaN, nothing is changed.
struct AdamW {
    Tensor master;  // (N) fp32, as are the next three
    Tensor m;
    Tensor v;
    Tensor gradient;
    Tensor rounded;  // optional (N) bf16
    Tensor clip;     // (1) fp32, from ClipFactor
    AdamCoefficients coefficients;

    OpInfo describe() const {
        EXPECT(m.like(master) && v.like(master) && gradient.like(master) && clip.size() == 1 &&
               (!rounded || rounded.size() == master.size()));
        return {"adamw", reads(master, m, v, gradient, clip), writes(master, m, v, rounded), 14 * master.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
