// Writes a trained model as a complete Hugging Face folder.
#pragma once

#include <functional>

#include "model/io/adapter.h"
#include "model/io/carried.h"
#include "model/io/folder.h"
#include "model/io/weights.h"
#include "parallel/comm/world.h"

namespace titanite {

struct SaveSource {
    ModelFiles files;   // as they were when the run began; only the writing rank needs them
    TensorTypes types;  // the input's, which are kept with its names
    std::string dtype;  // fp32 or bf16; empty: as the input
    int64_t largest_file = 5'000'000'000;
    FirstWeights first;      // frozen tensors are copied from here, since the model's may be rounded
    CarriedTensors carried;  // only the writing rank needs them
};

// The sizes of the files of weights, but for their headers.
std::vector<int64_t> weight_file_sizes(const ModelSpec& spec, const SaveSource& source);

// --- From a model in memory. Every rank must call these, and if they fail it is with a SharedError.

// The LoRA matrices and unfrozen tensors, which only rank 0 gets.
Adapter gather_adapter(Model& model, const World& world);

// Whether the input's types would round away a noticeable part of what was learned. They are taken to if the input has
// changed since it was loaded, for there is then nothing to measure from.
bool needs_fp32(Model& model, const World& world, const SaveSource& source, const Adapter& adapter);

// One after another the ranks send their shards, in small chunks, and rank 0 writes them, with the adapter merged in.
// The folder appears under its name only when it is whole, and then in place of any other.
void save_model(Model& model, const World& world, const SaveSource& source, const Adapter& adapter,
                const fs::path& folder);

// --- The same in one process, for a model that is never in memory: `fill` gives the values of a trained chunk.

Adapter read_adapter(const ModelSpec& spec, const ChunkVisitor& fill);
bool needs_fp32(const ModelSpec& spec, const SaveSource& source, const Adapter& adapter, const ChunkVisitor& fill);
void write_model(const ModelSpec& spec, const SaveSource& source, const Adapter& adapter, const fs::path& folder,
                 const ChunkVisitor& fill);

// All but the weights, with the pixel limits brought up to date.
void write_model_files(const ModelSpec& spec, const ModelFiles& files, const fs::path& folder);

}  // namespace titanite
