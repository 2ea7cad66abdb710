#include "model/recommender/click_loss.h"

#include <cmath>
#include <cstring>
#include <numbers>

#include "core/log.h"
#include "data/packing.h"

namespace titanite {
namespace {

constexpr size_t prediction_bytes = sizeof(float) + 1;  // a logit, and its label

}  // namespace

// The label was the likelier answer if its loss is below that of a guess.
Scores ClickLoss::score(std::span<const LabelScore> labels, const BatchPlan& /*plan*/, int /*sample*/) const {
    const float loss = labels[0].loss;
    return Scores::of(std::array{LabelScore{loss, loss < std::numbers::ln2_v<float> ? 1.0F : 0.0F}});
}

Figures ClickLoss::figures(const Scores& scores) const {
    return {{"loss", scores.mean_loss()},
            {"accuracy", static_cast<double>(scores.hits) / static_cast<double>(scores.labels)}};
}

void ClickLoss::keep(std::string& kept, std::span<const LabelScore> labels,
                     std::span<const PackedSamples> micro_batches) const {
    auto score = labels.begin();
    for (const PackedSamples& micro_batch : micro_batches) {
        for (const float label : micro_batch.features.labels) {
            const float logit = (score++)->hit;
            kept.append(reinterpret_cast<const char*>(&logit), sizeof logit);
            kept += label == 0 ? '0' : '1';
        }
    }
}

Figures ClickLoss::figures_of_kept(const std::vector<std::string>& kept) const {
    std::vector<float> positives, negatives;
    for (const std::string& of_rank : kept) {
        for (size_t at = 0; at < of_rank.size(); at += prediction_bytes) {
            float logit = 0;
            std::memcpy(&logit, &of_rank[at], sizeof logit);
            if (std::isnan(logit)) return {};  // as is the loss, which says so
            (of_rank[at + sizeof logit] == '1' ? positives : negatives).push_back(logit);
        }
    }
    const std::optional<double> auc = area_under_curve(std::move(positives), std::move(negatives));
    if (auc) return {{"auc", *auc}};
    log::warning("there is no AUC, since all the samples have the same label");
    return {};
}

std::optional<double> area_under_curve(std::vector<float> positives, std::vector<float> negatives) {
    if (positives.empty() || negatives.empty()) return std::nullopt;
    std::ranges::sort(positives);
    std::ranges::sort(negatives);
    size_t below = 0;
    size_t not_above = 0;
    size_t half_wins = 0;
    for (const float score : positives) {
        while (below < negatives.size() && negatives[below] < score) below++;
        while (not_above < negatives.size() && negatives[not_above] <= score) not_above++;
        half_wins += below + not_above;
    }
    return static_cast<double>(half_wins) / (2 * static_cast<double>(positives.size() * negatives.size()));
}

}  // namespace titanite
