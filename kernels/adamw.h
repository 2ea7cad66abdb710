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
        return {"sum_squares", reads(x), writes(out), 2 * x.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// One step's numbers, worked out on the host in double precision.
struct AdamCoefficients {
    float clip;             // multiplies the gradient
    float one_minus_beta1;  // given so, since rounding beta first would lose most of this number's digits
    float one_minus_beta2;
    float eps;
    float step_size;   // lr / (1 - beta1^step)
    float correction;  // 1 / sqrt(1 - beta2^step)
    float decay;       // 1 - lr * weight_decay
};

// g = clip * gradient        m += (1 - beta1) (g - m)        v += (1 - beta2) (g² - v)
// master = decay * master - step_size * m / (correction * sqrt(v) + eps)
// The same pass rounds the new weights to bf16 and clears the gradient for the next step.
struct AdamW {
    Tensor master;  // (N) fp32, as are the next three
    Tensor m;
    Tensor v;
    Tensor gradient;
    Tensor rounded;  // optional (N) bf16
    AdamCoefficients coefficients;

    OpInfo describe() const {
        EXPECT(m.like(master) && v.like(master) && gradient.like(master) &&
               (!rounded || rounded.size() == master.size()));
        return {"adamw", reads(master, m, v, gradient), writes(master, m, v, gradient, rounded), 14 * master.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
