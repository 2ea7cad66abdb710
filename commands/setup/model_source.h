// From --model to a model: its spec, its tokenizer and its first weights.
#pragma once

#include <memory>

#include "commands/flags/options.h"
#include "data/chat/encoder.h"
#include "model/config/presets.h"
#include "model/io/checkpoint.h"
#include "model/io/peft_adapter.h"
#include "model/model.h"

namespace titanite {

// What a model's folder and the flags say of its tensors. `train` and `plan` build their model and optimizer from this
// spec alone, so a flag that changes what is allocated or computed belongs in it.
struct ModelFolder {
    explicit ModelFolder(const Options& options);

    Encoder make_encoder(const Options& options) const;

    std::optional<PresetFolder> preset;  // for `plan`
    fs::path folder;
    ModelSpec spec;
    std::unique_ptr<PeftAdapter> adapter;  // that of --adapter
};

// The whole folder, read and checked but for the weights' values.
struct ModelSource : ModelFolder {
    explicit ModelSource(const Options& options);

    Encoder encoder;
    std::unique_ptr<Checkpoint> checkpoint;  // null from scratch, and for `inspect` and `prepare`
};

// Allocates the model, and loads or draws its weights.
std::unique_ptr<Model> build_model(const Options& options, const ModelSource& source, Mesh& mesh);

}  // namespace titanite
