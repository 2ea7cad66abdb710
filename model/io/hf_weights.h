// The weights in a Hugging Face folder: one safetensors file, or several and their index. What a run saves in order
// to resume is in shards.h and manifest.h.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/safetensors.h"
#include "model/config/config.h"
#include "model/layers/experts.h"

namespace titanite {

inline const std::string single_weights_file = "model.safetensors";
inline const std::string weights_index_file = "model.safetensors.index.json";
inline const std::string manifest_file = "manifest.index.json";  // marks a training checkpoint; see manifest.h

// Each stored tensor's type, as safetensors spells it. Empty for a model from scratch.
using TensorTypes = std::map<std::string, std::string>;

class HfWeights {
public:
    // Reads and checks every header, but no weights.
    explicit HfWeights(const fs::path& folder);
    HfWeights(const HfWeights&) = delete;

    const fs::path& folder() const { return folder_; }
    std::vector<std::string> names() const;
    const TensorTypes& types() const { return types_; }
    std::string fingerprint() const;  // of the files
    int64_t changed_at() const;       // the latest time at which one of them was written to, moved or deleted
    int64_t changed_at_opening() const { return changed_at_opening_; }
    bool has(const std::string& name) const { return file_of_.contains(name); }
    const SafetensorsFile& file_of(const std::string& name) const;
    const StoredTensor& tensor(const std::string& name) const { return file_of(name).tensors().at(name); }

    ExpertLayout expert_layout(const ModelConfig& config) const;

private:
    std::string usual_name(const std::string& stored) const;
    void open_shards();
    void add_file(const std::string& name);

    fs::path folder_;
    bool is_text_part_;
    std::map<std::string, SafetensorsFile> files_;
    std::map<std::string, const SafetensorsFile*> file_of_;
    TensorTypes types_;
    int64_t changed_at_opening_ = 0;
};

// transformers 5 judges each fused tensor by its own shape, and so never transposes a square one.
bool transformers_can_transpose(const DecoderConfig& config);

// The layout in which a model from scratch is saved.
ExpertLayout usual_expert_layout(const ModelConfig& config);

}  // namespace titanite
