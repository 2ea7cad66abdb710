// Direct preference optimization (DPO). A sample is a pair: one prompt, with a chosen answer and with a rejected one.
//
//     reward = β (log p(answer) - log p_reference(answer))
//     loss = -log σ(the chosen's reward - the rejected's)
//
// log p(answer) is minus the sum of its labels' cross-entropies. So the gradient is cross-entropy's with a weight for
// each label, which kernels/dpo.h derives. The reference model is not here: its scores come with the batch's plan,
// from commands/train/reference_scores.h.
#pragma once

#include "model/loss.h"

namespace titanite {

PairScore score_pair(std::span<const LabelScore> labels, const PairShape& pair);

class DpoLoss final : public Loss {
public:
    explicit DpoLoss(double beta) : beta_(beta) {}

    int64_t terms(const BatchPlan& plan) const override { return std::ssize(plan.samples); }
    WeighLabels weights(Device& device, const BatchPlan& plan, const MicroBatchShape& micro_batch) const override;
    Scores score(std::span<const LabelScore> labels, const BatchPlan& plan, int sample) const override;
    Figures figures(const Scores& scores) const override;

private:
    double beta_;
};

}  // namespace titanite
