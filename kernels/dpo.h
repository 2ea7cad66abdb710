// The slope of DPO's loss in each label's cross-entropy. model/dpo.h has the loss.
#pragma once

#include "kernels/op.h"

namespace titanite {

// A side's log probability is minus the sum of its labels' cross-entropies. With
//     margin = β ((chosen's - the reference's) - (rejected's - the reference's))        loss = -log σ(margin)
// the loss has the slope -σ(-margin) in the margin, and the margin has -β in a chosen label's cross-entropy. So
//     weight = β σ(-margin) for the chosen side's labels, and minus that for the rejected side's
struct DpoWeights {
    Tensor weights;    // (N) fp32
    Tensor scores;     // (N, 2) fp32: CrossEntropy's
    Tensor offsets;    // (2 pairs + 1) int32: where each side's labels start, the chosen's before the rejected's
    Tensor reference;  // (pairs, 2) fp32: the two sides' log probabilities under the reference model
    float beta;

    OpInfo describe() const {
        EXPECT(scores.has_shape(weights.size(), 2) && reference.columns() == 2);
        EXPECT(offsets.size() == reference.size() + 1);
        return {"dpo_weights", reads(scores, offsets, reference), writes(weights), weights.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
