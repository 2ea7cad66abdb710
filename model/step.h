// Runs this rank's share of a batch through the model, and takes a step of training.
#pragma once

#include <span>

#include "data/packing.h"
#include "model/model.h"
#include "parallel/optim/optimizer.h"

namespace titanite {

// Of a whole step, and the same on every rank.
struct RouterMetrics {
    double balance_loss = 0;  // unweighted; 0 if its weight is 0
    double busiest = 0;       // the most choices that any layer's expert had, over an even share
    double idle = 0;          // the share of all layers' experts that had none
};

struct BatchResult {
    // Each sample is scored on one rank, so these add up over the ranks.
    Scores scores;
    std::vector<int> samples;        // places in the plan
    std::vector<LabelScore> labels;  // theirs, end to end

    int64_t tokens = 0;                    // that passed through this rank
    std::optional<RouterMetrics> routers;  // in training, if the model has any
    GradientNorm norm;                     // after train_on_batch()

    // Calls visit(sample, its labels).
    template <class Visit>
    void for_each_sample(const BatchPlan& plan, const Visit& visit) const {
        size_t first = 0;
        for (const int sample : samples) {
            visit(sample, std::span(labels).subspan(first, plan.samples[sample].labels));
            first += plan.samples[sample].labels;
        }
    }
};

// Forward, and for a trained model backward too, which leaves the gradients of the batch's mean loss in the shards.
// On the null device `micro_batches` may be empty.
BatchResult run_batch(Model& model, const BatchPlan& plan, std::span<const PackedSamples> micro_batches,
                      bool only_forward = false);

// The same, and the update. The host issues all of it, and only then waits for the device: once, for the result.
BatchResult train_on_batch(Model& model, Optimizer& optimizer, const BatchPlan& plan,
                           std::span<const PackedSamples> micro_batches, int64_t step, double lr);

}  // namespace titanite
