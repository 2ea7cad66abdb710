// From --model to a model: its spec, its tokenizer and its first weights.
#pragma once

#include <memory>

#include "commands/flags/settings.h"
#include "data/chat/encoder.h"
#include "model/config/presets.h"
#include "model/io/hf_weights.h"
#include "model/io/peft_adapter.h"
#include "model/model.h"

namespace titanite {

// What a model's folder and the flags say of its tensors. `train` and `plan` build their model and optimizer from this
// spec alone, so a flag that changes what is allocated or computed belongs in it.
struct ModelFolder {
    // For `plan`, a published model need not be downloaded, unless its tokenizer is to read data.
    ModelFolder(const ModelSettings& settings, Command command, bool reads_data = true);

    Encoder make_encoder(const EncodingSettings& settings) const;

    std::string name;                    // as the user gave it
    std::optional<PresetFolder> preset;  // for `plan`
    fs::path folder;
    ModelSpec spec;
    RecordUse record_use = RecordUse::tokens;
    std::unique_ptr<PeftAdapter> adapter;  // that of --adapter
};

// The whole folder, read and checked but for the weights' values.
struct ModelSource : ModelFolder {
    ModelSource(const ModelSettings& settings, Command command);

    Encoder encoder;
    std::unique_ptr<HfWeights> hf_weights;  // null from scratch, and for `inspect` and `prepare`
};

// Host memory for --offload is reserved once, so this comes first if several models are to be built in turn.
void reserve_host_memory(Mesh& mesh, const std::vector<ModelSpec>& specs);

// Allocates the model, and loads or draws its weights.
std::unique_ptr<Model> build_model(const ModelSource& source, Mesh& mesh, int64_t seed);

}  // namespace titanite
