// Gives a model's parameters their first values. Each rank reads or draws only its own shard.
#pragma once

#include "model/checkpoint.h"
#include "model/model.h"

namespace titanite {

// The checkpoint must have exactly the model's tensors, in the right shapes.
void load_weights(Model& model, const Checkpoint& checkpoint);

// An element's value depends on the seed, its tensor's name and its place in that tensor, and so not on the layout.
void randomize_weights(Model& model, uint64_t seed);

}  // namespace titanite
