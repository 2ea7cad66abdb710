// The delta net's RMSNorms, which take each head of a row alone:
//
//     out = scale * x / sqrt(mean(x²) + eps) * weight * silu(gate)
//
// q and k get neither weight nor gate, and a scale that leaves them a length of 1. The delta rule's result gets both.
#pragma once

#include "kernels/op.h"

namespace titanite {

struct HeadNormInputs {
    Tensor x;       // (T, heads d)
    Tensor weight;  // optional (d), which all heads share
    Tensor gate;    // (T, heads d), if there is a weight
    int64_t head_size;
    float eps;
    float scale = 1;
};

struct HeadNormForward {
    Tensor out;  // (T, heads d)
    HeadNormInputs in;

    OpInfo describe() const {
        EXPECT(out.like(in.x) && out.columns() % in.head_size == 0);
        EXPECT(in.weight ? in.weight.size() == in.head_size && in.gate.like(out) : !in.gate);
        return {"head_norm", reads(in.x, in.weight, in.gate), writes(out), 8 * out.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// This is SwiGLU's backward (activation.h), with the weighted norm as its `up`, and then RMSNorm's (norm.h).
struct HeadNormBackward {
    Tensor dx;       // may be dy
    Tensor dweight;  // optional (d) fp32, added to
    Tensor dgate;    // optional
    Tensor dy;
    HeadNormInputs in;

    OpInfo describe() const {
        HeadNormForward{dy, in}.describe();
        EXPECT(dx.like(dy) && dweight.size() == in.weight.size() && dgate.like(in.gate));
        return OpInfo{"head_norm_backward", reads(dy, in.x, in.weight, in.gate, dweight), writes(dx, dweight, dgate),
                      20 * dx.size()}
            .in_launches(dweight ? 2 : 1);
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
