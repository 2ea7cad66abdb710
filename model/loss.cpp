#include "model/loss.h"

#include "model/dpo.h"
#include "model/recommender/click_loss.h"

namespace titanite {
namespace {

// The mean cross-entropy of the labels, for supervised fine-tuning and pre-training alike.
class NextTokenLoss final : public Loss {
public:
    int64_t terms(const BatchPlan& plan) const override { return plan.labels; }

    Scores score(std::span<const LabelScore> labels, const BatchPlan& /*plan*/, int /*sample*/) const override {
        return Scores::of(labels);
    }

    Figures figures(const Scores& scores) const override {
        return {{"loss", scores.mean_loss()},
                {"token_accuracy", static_cast<double>(scores.hits) / static_cast<double>(scores.labels)}};
    }
};

}  // namespace

std::unique_ptr<Loss> make_loss(const LossSettings& settings) {
    if (settings.kind == LossKind::dpo) return std::make_unique<DpoLoss>(settings.dpo_beta);
    if (settings.kind == LossKind::click) return std::make_unique<ClickLoss>();
    return std::make_unique<NextTokenLoss>();
}

Scores Scores::of(std::span<const LabelScore> labels) {
    Scores scores{.terms = std::ssize(labels), .labels = std::ssize(labels), .samples = 1};
    for (const LabelScore& label : labels) {
        scores.loss += label.loss;
        scores.hits += label.hit != 0 ? 1 : 0;
    }
    scores.labelled_samples = labels.empty() ? 0 : 1;
    scores.exact_samples = scores.hits == scores.labels ? scores.labelled_samples : 0;
    return scores;
}

Scores& Scores::operator+=(const Scores& other) {
    loss += other.loss;
    terms += other.terms;
    labels += other.labels;
    hits += other.hits;
    samples += other.samples;
    labelled_samples += other.labelled_samples;
    exact_samples += other.exact_samples;
    for (size_t i = 0; i < tallies.size(); i++) tallies[i] += other.tallies[i];
    return *this;
}

}  // namespace titanite
