// Writes a trained model as a complete Hugging Face folder.
#pragma once

#include "model/checkpoint.h"
#include "model/folder.h"
#include "model/model.h"

namespace titanite {

struct SaveSource {
    ModelFiles files;              // as they were when the run began; only the writing rank needs them
    const Checkpoint* checkpoint;  // whose names and types are kept; null for a model from scratch
    std::string dtype;             // fp32 or bf16; empty: as the input
    int64_t largest_file = 5'000'000'000;
};

// Every rank must call this. They gather one buffer at a time, and the group's first rank writes it.
// The folder appears under its name only when it is whole.
void save_model(Model& model, const SaveSource& source, const fs::path& folder);

}  // namespace titanite
