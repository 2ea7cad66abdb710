// Tensors that a checkpoint holds for other programs: Qwen3.5's layer for multi-token prediction, which servers use for
// speculative decoding. They take no part in training, and go into the saved model bit for bit.
#pragma once

#include <memory>

#include "model/io/hf_weights.h"

namespace titanite {

inline bool is_carried(const ModelConfig& config, const std::string& tensor) {
    return config.has_mtp && tensor.starts_with("mtp.");
}

// They are read when a run begins, so that nothing which befalls the input can spoil its end.
struct CarriedTensor {
    StoredTensor stored;
    std::shared_ptr<const std::string> bytes;
};
using CarriedTensors = std::map<std::string, CarriedTensor>;

inline CarriedTensors read_carried(const ModelConfig& config, const HfWeights& hf_weights) {
    CarriedTensors tensors;
    for (const std::string& name : hf_weights.names()) {
        if (!is_carried(config, name)) continue;
        const StoredTensor& stored = hf_weights.tensor(name);
        const auto bytes = std::make_shared<std::string>(stored.bytes(), '\0');
        hf_weights.file_of(name).file().read(stored.offset, bytes->data(), stored.bytes());
        tensors[name] = {stored, bytes};
    }
    return tensors;
}

}  // namespace titanite
