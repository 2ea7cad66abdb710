// Runs this rank's share of a batch through the model.
#pragma once

#include <span>

#include "data/packing.h"
#include "model/model.h"

namespace titanite {

struct Scores {
    double loss = 0;  // summed over labels
    int64_t labels = 0;
    int64_t samples = 0;
    int64_t labelled_samples = 0;
    int64_t exact_samples = 0;  // in which every label was the likeliest token

    Scores& operator+=(const Scores& other);
};

// Forward, and for a trained model backward too, which leaves the gradients of the batch's mean loss in the shards.
// Returns the scores of this rank's samples. On the null device `packs` may be empty.
Scores run_batch(Model& model, const BatchPlan& plan, std::span<const PackedSamples> packs);

}  // namespace titanite
