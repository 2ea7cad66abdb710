// Gives a model's parameters their first values. Each rank reads or draws only its own shard.
#pragma once

#include "model/checkpoint.h"
#include "model/model.h"
#include "model/pieces.h"

namespace titanite {

// An InputError unless the checkpoint has exactly the model's tensors, in the right shapes. Allocates nothing.
void check_tensors(const ModelSpec& spec, const Checkpoint& checkpoint);

void load_weights(Model& model, const Checkpoint& checkpoint);

// An element's value depends on the seed, its tensor's name and its place in that tensor, and so not on the layout.
void randomize_weights(Model& model, uint64_t seed);

// The same values, for one chunk.
void load_chunk(const Chunk& chunk, const ModelConfig& config, const Checkpoint& checkpoint, std::span<float> values);
void randomize_chunk(const Chunk& chunk, uint64_t seed, std::span<float> values);

}  // namespace titanite
