// Gives a model's parameters their first values. Each rank reads or draws only its own shard.
#pragma once

#include "model/io/hf_weights.h"
#include "model/io/peft_adapter.h"
#include "model/model.h"

namespace titanite {

// What no file has is drawn. A drawn element depends on the seed, its tensor's name and its place in that tensor, and
// so not on the layout.
struct FirstWeights {
    const HfWeights* hf_weights = nullptr;  // null from scratch
    uint64_t seed = 0;
    const PeftAdapter* adapter = nullptr;  // its tensors go before the checkpoint's

    void fill(const Chunk& chunk, const ModelConfig& config, std::span<float> values) const;
};

// An InputError unless the checkpoint has exactly the model's tensors, in the right shapes. Allocates nothing.
void check_tensors(ModelSpec spec, const HfWeights& hf_weights, const PeftAdapter* adapter = nullptr);

void load_weights(Model& model, const FirstWeights& first);

// An InputError unless the files still hold what this rank has of the tensors that are not trained.
void check_frozen_weights(Model& model, const FirstWeights& first);

}  // namespace titanite
