// A run's LoRA matrices, whole and on the host: saved as PEFT's folder, and merged into the weights that they adapt.
//
// PEFT reaches routers and experts as parameters, not as modules. It wraps the experts' module once for each adapted
// stack, so with two, gate_up_proj's matrices are under "experts.base_layer" and down_proj's under "experts". All the
// experts' a are one (E r, in) matrix, and their b one (out, r E) matrix.
#pragma once

#include "core/json.h"
#include "model/io/slices.h"

namespace titanite {

class Adapter {
public:
    explicit Adapter(const ModelSpec& spec) : spec_(spec) {}

    // A chunk of one of its matrices, or of a tensor that is unfrozen.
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

    std::string name_in_peft(const std::string& tensor) const;
    bool saves_tied_table() const;
    Json config(const std::string& base) const;

    const ModelSpec& spec_;
    std::map<std::string, Matrix> matrices_;
};

}  // namespace titanite
