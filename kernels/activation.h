// The MLPs' activation functions.
#pragma once

#include "kernels/op.h"

namespace titanite {

// out = silu(gate) * up, where silu(g) = g * sigmoid(g)
struct SwigluForward {
    Tensor out;      // (T, I)
    Tensor gate_up;  // (T, 2I), gate first

    OpInfo describe() const {
        EXPECT(gate_up.has_shape(out.rows(), 2 * out.columns()));
        return {"swiglu", reads(gate_up), writes(out), 5 * out.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// With s = sigmoid(gate), the output is gate * s * up. The sigmoid's slope is s * (1 - s), so by the product rule
// that of gate * s is s + gate * s * (1 - s):
//     dgate = dy * up * s * (1 + gate * (1 - s))        dup = dy * gate * s
struct SwigluBackward {
    Tensor dgate_up;  // (T, 2I)
    Tensor dy;        // (T, I)
    Tensor gate_up;   // (T, 2I)

    OpInfo describe() const {
        EXPECT(dgate_up.like(gate_up) && gate_up.has_shape(dy.rows(), 2 * dy.columns()));
        return {"swiglu_backward", reads(dy, gate_up), writes(dgate_up), 11 * dy.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// gelu(x) = x * cdf(x), with the normal distribution's cdf either exact or approximated:
enum class Gelu {
    erf,   // cdf(x) = (1 + erf(x / sqrt(2))) / 2
    tanh,  // cdf(x) = (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x³))) / 2
};

struct GeluForward {
    Tensor out;  // (T, I)
    Tensor x;    // (T, I)
    Gelu form;

    OpInfo describe() const {
        EXPECT(out.like(x));
        return {"gelu", reads(x), writes(out), 8 * x.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// By the product rule, dx = dy * (cdf(x) + x * cdf'(x)).
//     erf:   cdf' is the normal density, exp(-x² / 2) / sqrt(2 pi).
//     tanh:  with u the argument of tanh, cdf = sigmoid(2 u). So cdf' = cdf * (1 - cdf) * 2 u', where
//            u' = sqrt(2 / pi) * (1 + 3 * 0.044715 x²).
struct GeluBackward {
    Tensor dx;  // (T, I); may be dy
    Tensor dy;  // (T, I)
    Tensor x;   // (T, I)
    Gelu form;

    OpInfo describe() const {
        EXPECT(dx.like(x) && dy.like(x));
        return {"gelu_backward", reads(dy, x), writes(dx), 16 * x.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
