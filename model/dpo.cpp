#include "model/dpo.h"

#include <cmath>

#include "kernels/dpo.h"

namespace titanite {
namespace {

// The places in Scores::tallies.
constexpr int chosen_rewards = 0, rejected_rewards = 1, chosen_wins = 2, chosen_labels = 3;

PairScore reference_of(const BatchPlan& plan, int sample) {
    return plan.reference.empty() ? PairScore() : plan.reference[sample];
}

double minus_log_sigmoid(double x) { return std::max(-x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

PairScore score_pair(std::span<const LabelScore> labels, const PairShape& pair) {
    return {static_cast<float>(-Scores::of(labels.first(labels.size() - pair.rejected_labels)).loss),
            static_cast<float>(-Scores::of(labels.last(pair.rejected_labels)).loss)};
}

WeighLabels DpoLoss::weights(Device& device, const BatchPlan& plan, const MicroBatchShape& micro_batch) const {
    std::vector<int32_t> bounds{0};
    std::vector<float> sums;
    for (const int sample : micro_batch.samples) {
        const SampleShape& shape = plan.samples[sample];
        const auto end = static_cast<int32_t>(bounds.back() + shape.labels);
        bounds.insert(bounds.end(), {static_cast<int32_t>(end - shape.pair.rejected_labels), end});
        sums.insert(sums.end(), {reference_of(plan, sample).chosen, reference_of(plan, sample).rejected});
    }
    const Tensor offsets = device.upload(bounds, std::ssize(bounds));
    const Tensor reference = device.upload(sums, std::ssize(micro_batch.samples), 2);
    return [&device, offsets, reference, beta = static_cast<float>(beta_)](const Tensor& scores) {
        Tensor weights = device.empty(DType::fp32, scores.rows());
        device.run(DpoWeights{weights, scores, offsets, reference, beta});
        return weights;
    };
}

Scores DpoLoss::score(std::span<const LabelScore> labels, const BatchPlan& plan, int sample) const {
    const PairShape& pair = plan.samples[sample].pair;
    const PairScore policy = score_pair(labels, pair), reference = reference_of(plan, sample);
    const double chosen = beta_ * (policy.chosen - reference.chosen);
    const double rejected = beta_ * (policy.rejected - reference.rejected);

    Scores scores = Scores::of(labels.first(labels.size() - pair.rejected_labels));  // only these should be hits
    scores.loss = minus_log_sigmoid(chosen - rejected);
    scores.terms = 1;
    scores.tallies[chosen_labels] = static_cast<double>(std::exchange(scores.labels, std::ssize(labels)));
    scores.tallies[chosen_rewards] = chosen;
    scores.tallies[rejected_rewards] = rejected;
    scores.tallies[chosen_wins] = chosen > rejected ? 1 : 0;
    return scores;
}

Figures DpoLoss::figures(const Scores& scores) const {
    const auto mean = [&](int tally) { return scores.tallies[tally] / static_cast<double>(scores.terms); };
    return {{"loss", scores.mean_loss()},
            {"reward_accuracy", mean(chosen_wins)},
            {"reward_margin", mean(chosen_rewards) - mean(rejected_rewards)},
            {"reward_chosen", mean(chosen_rewards)},
            {"reward_rejected", mean(rejected_rewards)},
            {"token_accuracy", static_cast<double>(scores.hits) / scores.tallies[chosen_labels]}};
}

}  // namespace titanite
