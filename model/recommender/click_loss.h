// A recommender's loss: the mean binary cross-entropy of the samples. Evaluation adds the AUC.
#pragma once

#include <optional>

#include "model/loss.h"

namespace titanite {

// A sample's LabelScore has its logit in place of a hit: see BinaryCrossEntropy.
class ClickLoss final : public Loss {
public:
    int64_t terms(const BatchPlan& plan) const override { return plan.labels; }
    Scores score(std::span<const LabelScore> labels, const BatchPlan& plan, int sample) const override;
    Figures figures(const Scores& scores) const override;

    void keep(std::string& kept, std::span<const LabelScore> labels,
              std::span<const PackedSamples> micro_batches) const override;
    Figures figures_of_kept(const std::vector<std::string>& kept) const override;
};

// The area under the ROC curve: the chance that a random positive outscores a random negative, with ties as half. No
// score may be NaN. Nothing if either kind is missing.
std::optional<double> area_under_curve(std::vector<float> positives, std::vector<float> negatives);

}  // namespace titanite
