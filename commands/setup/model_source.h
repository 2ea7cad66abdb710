// From --model to a model: its spec, its tokenizer and its first weights.
#pragma once

#include <memory>

#include "commands/flags/settings.h"
#include "data/chat/encoder.h"
#include "data/dataset.h"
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

    // A `checkpoint` that is resumed has the latest numbering of Criteo's hashes.
    Encoder make_encoder(const EncodingSettings& settings, const fs::path& checkpoint = {}) const;

    // Adds to the spec what the data decides: how a recommender's tables are best sharded.
    const ModelSpec& adapt_to(const Dataset& dataset, int64_t batch_size);

    std::string name;                    // as the user gave it
    std::optional<PresetFolder> preset;  // for `plan`
    fs::path folder;
    ModelSpec spec;
    RecordUse record_use = RecordUse::tokens;
    std::unique_ptr<PeftAdapter> adapter;  // that of --adapter
};

// The whole folder, read and checked but for the weights' values.
struct ModelSource : ModelFolder {
    ModelSource(const ModelSettings& settings, Command command, const fs::path& checkpoint = {});

    // A command for the trained model, and its flags after --model.
    std::pair<std::string, std::string> way_to_try() const;

    Encoder encoder;
    std::unique_ptr<HfWeights> hf_weights;  // null from scratch, and for `inspect` and `prepare`
};

// Host memory for --offload is reserved once, so this comes first if several models are to be built in turn.
void reserve_host_memory(Mesh& mesh, const std::vector<ModelSpec>& specs);

// Allocates the model, and loads or draws its weights.
std::unique_ptr<Model> build_model(const ModelSource& source, Mesh& mesh, int64_t seed);

}  // namespace titanite
