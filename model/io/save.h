// Writes a trained model as a complete Hugging Face folder.
#pragma once

#include <functional>

#include "model/io/adapter.h"
#include "model/io/folder.h"
#include "model/io/weights.h"
#include "parallel/comm/world.h"

namespace titanite {

struct SaveSource {
    ModelFiles files;   // as they were when the run began; only the writing rank needs them
    TensorTypes types;  // the input's, which are kept with its names
    std::string dtype;  // fp32 or bf16; empty: as the input
    int64_t largest_file = 5'000'000'000;
    FirstWeights first;  // frozen tensors are copied from here, since the model's may be rounded
};

// Every rank must call this. One after another they send their shards, in small chunks, and rank 0 writes them.
// The folder appears under its name only when it is whole, and then in place of any other.
// Adapters are merged into their weights, and rank 0 also gets them as they are.
Adapter save_model(Model& model, const World& world, const SaveSource& source, const fs::path& folder);

// In one process, for a model that is never in memory: `fill` gives the values of one trained chunk after another.
using ChunkVisitor = std::function<void(const Chunk&, std::span<float>)>;
void write_model(const ModelSpec& spec, const SaveSource& source, const fs::path& folder, const ChunkVisitor& fill);
Adapter read_adapter(const ModelSpec& spec, const ChunkVisitor& fill);

// All but the weights, with the pixel limits brought up to date.
void write_model_files(const ModelSpec& spec, const ModelFiles& files, const fs::path& folder);

}  // namespace titanite
