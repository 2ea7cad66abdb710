// Writes a trained model as a complete Hugging Face folder.
#pragma once

#include "model/checkpoint.h"
#include "model/folder.h"
#include "model/pieces.h"
#include "parallel/world.h"

namespace titanite {

struct SaveSource {
    ModelFiles files;   // as they were when the run began; only the writing rank needs them
    TensorTypes types;  // the input's, which are kept with its names
    std::string dtype;  // fp32 or bf16; empty: as the input
    int64_t largest_file = 5'000'000'000;
};

// Every rank must call this. One after another they send their shards, in small chunks, and rank 0 writes them.
// The folder appears under its name only when it is whole, and then in place of any other.
void save_model(Model& model, const World& world, const SaveSource& source, const fs::path& folder);

// In one process, for a model that is never in memory: `fill` gives the values of one chunk after another.
void write_model(const ModelSpec& spec, const SaveSource& source, const fs::path& folder,
                 const std::function<void(const Chunk&, std::span<float>)>& fill);

// All but the weights, with the pixel limits brought up to date.
void write_model_files(const ModelSpec& spec, const ModelFiles& files, const fs::path& folder);

}  // namespace titanite
