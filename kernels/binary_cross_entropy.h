// The loss of a yes or a no.
#pragma once

#include "kernels/op.h"

namespace titanite {

// With the logit z = x + bias, p = sigmoid(z) is the chance of a yes, and
//     loss = -label log p - (1 - label) log(1 - p) = max(z, 0) - label z + log(1 + e^-|z|)
// The second form cannot overflow. Its slope is p - label, so dx = scale * (p - label).
// The bias is added here so that a logit is never rounded to bf16, which would make ties of unlike samples.
struct BinaryCrossEntropy {
    Tensor scores;  // (T, 2) fp32: the loss, and z
    Tensor dx;      // optional (T)
    Tensor x;       // (T) fp32
    Tensor bias;    // (1)
    Tensor labels;  // (T) fp32
    float scale;

    OpInfo describe() const {
        EXPECT(scores.has_shape(x.size(), 2) && labels.size() == x.size() && bias.size() == 1);
        EXPECT(x.contiguous() && labels.contiguous());
        EXPECT(!dx || (dx.size() == x.size() && dx.dtype() == bias.dtype() && dx.contiguous()));
        return {"binary_cross_entropy", reads(x, bias, labels), writes(scores, dx), 12 * x.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
