// Reads a LoRA adapter that PEFT wrote, or that titanite did. adapter.h explains how PEFT stores the experts' adapters.
//
// The file's tensors say what is adapted, and the config how strongly. Whatever would make PEFT compute something else
// than w + s b a, or whole tensors in place of the model's, is refused by name.
#pragma once

#include "model/io/slices.h"

namespace titanite {

class PeftAdapter {
public:
    // Reads and checks the config and the header, for a model without adapters.
    PeftAdapter(const fs::path& folder, ModelSpec model);

    const Tuning& tuning() const { return tuning_; }
    double dropout() const { return dropout_; }
    const fs::path& path() const { return file_.file().path(); }

    bool has(const std::string& tensor) const { return sources_.contains(whole_tensor_of(tensor)); }
    void read(const Chunk& chunk, std::span<float> values) const;

    // PEFT saves a copy of the embedding or the head beside its adapter, and loads that over the model's. An InputError
    // unless that would change nothing.
    void check_copies(const std::function<void(const std::string&, int64_t first, std::span<float>)>& read_base) const;

private:
    class Reader;

    // One of the file's matrices, and where it goes in one of ours.
    struct Source {
        std::string key;
        int64_t row = 0;
        int64_t column = 0;
        float factor = 1;
        bool interleaves_experts = false;
    };

    std::vector<float> assemble(const TensorSlice& slice) const;

    SafetensorsFile file_;
    Tuning tuning_;
    double dropout_ = 0;
    std::map<std::string, std::vector<Source>> sources_;            // by our tensors' names
    std::map<std::string, std::string> copies_;                     // the model's tensor for each such key
    mutable std::pair<std::string, std::vector<float>> assembled_;  // the latest
};

}  // namespace titanite
