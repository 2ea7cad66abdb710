// RMSNorm and LayerNorm, each fused with the residual add that comes before it.
//
// With n = (x - mean) / sqrt(variance + eps) over a row, out = n * weight + bias.
// RMSNorm is the form without a bias, and takes the mean to be 0. A zero-centred norm stores its weight less 1,
// and `offset` gives that back in fp32.
#pragma once

#include "kernels/op.h"

namespace titanite {

struct NormForward {
    Tensor out;       // (T, C)
    Tensor x;         // (T, C); with a residual, x += residual first
    Tensor residual;  // optional (T, C)
    Tensor weight;    // (C)
    Tensor bias;      // optional (C)
    float eps;
    float offset = 0;

    OpInfo describe() const {
        EXPECT(out.like(x) && weight.size() == x.columns());
        EXPECT((!residual || residual.like(x)) && (!bias || bias.like(weight)));
        return {"norm", reads(x, residual, weight, bias), residual ? writes(out, x) : writes(out), 5 * x.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// out = n * weight + bias gives dweight and dbias at once, and g = dy * weight as the gradient of n.
// In a row, write n = c * r, with c = x - mean and r = 1 / sqrt(mean(c²) + eps). Every element of c moves r too:
//     ∂r/∂c[j] = -r³ c[j] / C,  so  ∂n[i]/∂c[j] = r * ([i = j] - n[i] n[j] / C),  and  dc = r * (g - n * mean(g * n))
// For RMSNorm c is x, and that is all. LayerNorm subtracts the mean, whose backward is dx = dc - mean(dc). As n has a
// mean of 0, that leaves
//     dx = r * (g - mean(g) - n * mean(g * n))
// The row's statistics are computed again, which costs less than keeping them.
struct NormBackward {
    Tensor dx;       // (T, C)
    Tensor dweight;  // (C) += dy * n, summed over rows
    Tensor dbias;    // optional (C) += dy, summed over rows
    Tensor dy;       // (T, C)
    Tensor dskip;    // optional (T, C): the gradient that reaches x past the norm, added to dx
    Tensor x;        // (T, C), with the residual in it
    Tensor weight;   // (C)
    float eps;
    float offset = 0;

    OpInfo describe() const {
        EXPECT(dx.like(x) && dy.like(x) && weight.size() == x.columns() && dweight.size() == x.columns());
        EXPECT((!dskip || dskip.like(x)) && (!dbias || dbias.like(dweight)));
        return OpInfo{"norm_backward", reads(dy, dskip, x, weight, dweight, dbias), writes(dx, dweight, dbias),
                      12 * x.size()}
            .in_launches(2);
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
