// The loss and its gradient in one operation, so that logits need no second copy.
#pragma once

#include "kernels/op.h"

namespace titanite {

// loss = log(sum(exp(logits))) - logits[target]
// dlogits = gradient_scale * (softmax(logits) - onehot(target))
struct CrossEntropy {
    Tensor scores;   // (N, 2) fp32: the loss; then 1 if the target is the first of the largest logits, else 0
    Tensor logits;   // (N, V); replaced by dlogits, unless gradient_scale is 0
    Tensor targets;  // (N) int32
    float gradient_scale;

    OpInfo describe() const {
        EXPECT(scores.has_shape(logits.rows(), 2) && targets.size() == logits.rows());
        return {"cross_entropy", reads(logits, targets), gradient_scale != 0 ? writes(scores, logits) : writes(scores),
                6 * logits.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
