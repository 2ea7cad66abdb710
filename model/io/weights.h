// Gives a model's parameters their first values. Each rank reads or draws only its own shard.
#pragma once

#include "model/io/checkpoint.h"
#include "model/io/pieces.h"
#include "model/model.h"

namespace titanite {

// Adapters are always drawn. A drawn element depends on the seed, its tensor's name and its place in that tensor, and
// so not on the layout.
struct FirstWeights {
    const Checkpoint* checkpoint = nullptr;  // null from scratch
    uint64_t seed = 0;

    void fill(const Chunk& chunk, const ModelConfig& config, std::span<float> values) const;
};

// An InputError unless the checkpoint has exactly the model's tensors, in the right shapes. Allocates nothing.
void check_tensors(const ModelSpec& spec, const Checkpoint& checkpoint);

void load_weights(Model& model, const FirstWeights& first);

// An InputError unless the files still hold what this rank has of the tensors that are not trained.
void check_frozen_weights(Model& model, const FirstWeights& first);

}  // namespace titanite
