// What training lowers. The head gives each label its cross-entropy, and a Loss says what to make of those.
//
// To add a loss, name it in LossKind and in the flag --loss, derive a class as dpo.h does, and return that from
// make_loss(). A preference loss also goes in takes_pairs(), and weighs its labels by a kernel like kernels/dpo.h.
// Layouts, evaluation, metrics.jsonl and the report then take it as it is.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "core/batch_plan.h"
#include "data/packing.h"
#include "kernels/device.h"

namespace titanite {

enum class LossKind { sft, dpo, click };

struct LossSettings {
    LossKind kind = LossKind::sft;
    double dpo_beta = 0.1;

    // Then a sample is a chosen and a rejected answer, which the starting model scores before the run.
    bool takes_pairs() const { return kind == LossKind::dpo; }
};

// A row of the head's result: see CrossEntropy.
struct LabelScore {
    float loss;
    float hit;  // 1 if the label was the likeliest token
};

// Sums over samples, so those of batches and of ranks add up.
struct Scores {
    double loss = 0;    // of all the terms
    int64_t terms = 0;  // whose mean is the loss
    int64_t labels = 0;
    int64_t hits = 0;
    int64_t samples = 0;
    int64_t labelled_samples = 0;
    int64_t exact_samples = 0;        // in which every label was a hit
    std::array<double, 4> tallies{};  // whatever else the loss keeps count of

    static Scores of(std::span<const LabelScore> labels);  // one sample's, with a term for each label
    Scores& operator+=(const Scores& other);
    double mean_loss() const { return loss / static_cast<double>(terms); }
};

// The metrics that a run reports, by name: "loss" first.
using Figures = std::vector<std::pair<std::string, double>>;

// Maps a micro-batch's scores, (N, 2), to d(summed loss) / d(each label's cross-entropy), (N).
using WeighLabels = std::function<Tensor(const Tensor& scores)>;

class Loss {
public:
    virtual ~Loss() = default;

    // A step's loss is the mean of so many terms, however the ranks share them out.
    virtual int64_t terms(const BatchPlan& plan) const = 0;

    // For the backward pass, on the device. Empty if every slope is 1, which spares the head a look at the scores.
    virtual WeighLabels weights(Device& /*device*/, const BatchPlan& /*plan*/,
                                const MicroBatchShape& /*micro_batch*/) const {
        return {};
    }

    // For the metrics, on the host.
    virtual Scores score(std::span<const LabelScore> labels, const BatchPlan& plan, int sample) const = 0;
    virtual Figures figures(const Scores& scores) const = 0;

    // For an evaluation's figures that are no sums, such as the AUC: what a rank keeps of each batch, and what to make
    // of all that the ranks have kept.
    virtual void keep(std::string& /*kept*/, std::span<const LabelScore> /*labels*/,
                      std::span<const PackedSamples> /*micro_batches*/) const {}
    virtual Figures figures_of_kept(const std::vector<std::string>& /*kept*/) const { return {}; }
};

std::unique_ptr<Loss> make_loss(const LossSettings& settings);

}  // namespace titanite
