// What a recommender's blocks need to know about one micro-batch. T counts this rank's samples in the dense tower.
#pragma once

#include "model/micro_batch.h"
#include "parallel/block.h"

namespace titanite {

// One micro-batch's part of what this rank looks up in a TableGroup.
struct MicroBatchBags {
    Tensor rows;  // of the whole step
    Tensor offsets;
    int64_t lookups;
    Tensor dy;  // for the backward to fill: the gradient of each of these bags
};

struct RecommenderInputs {
    // In the dense tower.
    Tensor dense;   // (T, dense_features)
    Tensor labels;  // (T) fp32

    // In the sparse tower.
    Split served;  // all ranks' samples, by the member that serves them
    std::vector<MicroBatchBags> groups;

    Route route;  // from the samples that this rank serves to the dense tower
};

inline const RecommenderInputs& inputs_of(const MicroBatch& batch) {
    return std::any_cast<const RecommenderInputs&>(batch.other_inputs);
}

}  // namespace titanite
