// Adagrad's update: each element's step shrinks with the gradients that it has had so far.
#pragma once

#include "kernels/op.h"

namespace titanite {

struct AdagradCoefficients {
    float lr;
    float eps;
    float weight_decay;
};

// g = clip * gradient + weight_decay * master        squares += g²        master -= lr * g / (sqrt(squares) + eps)
// The same pass rounds the new weights to bf16.
// If clip is NaN, nothing is changed.
struct Adagrad {
    Tensor master;  // (N) fp32, as are the next two
    Tensor squares;
    Tensor gradient;
    Tensor rounded;  // optional (N) bf16
    Tensor clip;     // (1) fp32, from ClipFactor
    AdagradCoefficients coefficients;

    OpInfo describe() const {
        EXPECT(squares.like(master) && gradient.like(master) && clip.size() == 1 &&
               (!rounded || rounded.size() == master.size()));
        return {"adagrad", reads(master, squares, gradient, clip), writes(master, squares, rounded),
                10 * master.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
