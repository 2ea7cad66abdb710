// The activation function of a recommender's MLPs.
#pragma once

#include "kernels/op.h"

namespace titanite {

// y = max(x, 0), where y may be x. A NaN stays one.
struct ReluForward {
    Tensor y;  // (T, C)
    Tensor x;

    OpInfo describe() const {
        EXPECT(y.like(x));
        return {"relu", reads(x), writes(y), y.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// dx = dy where y > 0, and 0 elsewhere. It needs only the output, so the input need not be kept.
struct ReluBackward {
    Tensor dx;
    Tensor dy;
    Tensor y;

    OpInfo describe() const {
        EXPECT(dx.like(y) && dy.like(y));
        return {"relu_backward", reads(dy, y), writes(dx), y.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
