// A sigmoid gate, as on Qwen3.5's attention and on its shared expert.
#pragma once

#include "kernels/op.h"

namespace titanite {

// out = x * sigmoid(gate)
struct GateForward {
    Tensor out;   // (T, C)
    Tensor x;     // (T, C)
    Tensor gate;  // (T, C), or (T, 1) for one that a whole row shares

    bool is_shared() const { return gate.columns() == 1; }

    OpInfo describe() const {
        EXPECT(out.like(x) && gate.rows() == x.rows() && (is_shared() || gate.like(x)));
        return {"gate", reads(x, gate), writes(out), 4 * x.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// With s = sigmoid(gate):  dx = dy * s,  dgate = dy * x * s * (1 - s).  A shared gate gets the sum over its row.
struct GateBackward {
    Tensor dx;  // may be dy
    Tensor dgate;
    Tensor dy;
    Tensor x;
    Tensor gate;

    bool is_shared() const { return gate.columns() == 1; }

    OpInfo describe() const {
        GateForward{dy, x, gate}.describe();
        EXPECT(dx.like(x) && dgate.like(gate));
        return {"gate_backward", reads(dy, x, gate), writes(dx, dgate), 8 * x.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
