// The delta net's short convolution along the tokens. It is causal, and each channel has a filter of its own:
//
//     before[t] = the sum over j of weight[j] * x[t - (taps - 1) + j]        out = silu(before)
//
// Sequences are packed end to end, and each has zeros before it.
#pragma once

#include "kernels/op.h"

namespace titanite {

struct ConvForward {
    static constexpr int most_taps = 8;

    Tensor out;      // (T, C)
    Tensor x;        // (T, C)
    Tensor weight;   // (C, taps)
    Tensor offsets;  // (sequences + 1) int32: sequence i has the rows from [i] up to [i + 1]

    OpInfo describe() const {
        EXPECT(out.like(x) && weight.rows() == x.columns() && weight.columns() <= most_taps && weight.contiguous());
        return {"conv", reads(x, weight, offsets), writes(out), (2 * weight.columns() + 4) * x.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// dbefore = dy * silu'(before), with `before` computed again. x[t] occurs in the next `taps` of those, so
//     dx[t] = the sum over j of weight[j] * dbefore[t + (taps - 1) - j]
//     dweight[j] += the sum over t of dbefore[t] * x[t - (taps - 1) + j]
struct ConvBackward {
    Tensor dx;       // (T, C)
    Tensor dweight;  // (C, taps) fp32
    Tensor dy;       // (T, C)
    Tensor x;
    Tensor weight;
    Tensor offsets;

    OpInfo describe() const {
        ConvForward{dy, x, weight, offsets}.describe();
        EXPECT(dx.like(x) && dweight.size() == weight.size() && dweight.contiguous());
        return OpInfo{"conv_backward", reads(dy, x, weight, offsets, dweight), writes(dx, dweight),
                      (6 * weight.columns() + 8) * x.size()}
            .in_launches(2);
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
