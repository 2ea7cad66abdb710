// A run's LoRA matrices, whole and on the host: saved as PEFT's folder, and merged into the weights that they adapt.
#pragma once

#include "model/io/pieces.h"

namespace titanite {

class Adapter {
public:
    explicit Adapter(const ModelSpec& spec) : spec_(spec) {}

    // A chunk of one of its matrices.
    void store(const Chunk& chunk, std::span<const float> values);

    // w += s b a, for a chunk of any frozen tensor. Without an adapter it keeps its bits.
    void merge_into(const Chunk& chunk, std::span<float> values) const;

    // `base` is the name or folder of the model that it adapts, and empty for random weights.
    void write(const fs::path& folder, const std::string& base) const;

private:
    struct Matrix {
        std::vector<int64_t> shape;
        std::vector<float> values;
    };

    std::vector<std::string> target_modules() const;

    const ModelSpec& spec_;
    std::map<std::string, Matrix> matrices_;
};

}  // namespace titanite
