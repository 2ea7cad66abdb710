// Writes a trained model as a complete Hugging Face folder.
#pragma once

#include "model/checkpoint.h"
#include "model/folder.h"
#include "model/model.h"
#include "parallel/world.h"

namespace titanite {

struct SaveSource {
    ModelFiles files;              // as they were when the run began; only the writing rank needs them
    const Checkpoint* checkpoint;  // whose names and types are kept; null for a model from scratch
    std::string dtype;             // fp32 or bf16; empty: as the input
    int64_t largest_file = 5'000'000'000;
};

// Every rank must call this. One after another they send their shards, in small chunks, and rank 0 writes them.
// The folder appears under its name only when it is whole.
void save_model(Model& model, const World& world, const SaveSource& source, const fs::path& folder);

}  // namespace titanite
