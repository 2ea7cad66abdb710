// A model's architecture, from config.json in its old or new spelling.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/files.h"

namespace titanite {

// For each pair of a head: how fast it turns, and which of the token's positions it follows. See kernels/rope.h.
struct RopeConfig {
    std::vector<float> frequencies;
    std::vector<int32_t> axes;
};

struct ExpertsConfig {
    int64_t count = 0;
    int64_t per_token = 0;
    int64_t width = 0;
    bool normalize = false;
    std::vector<bool> in_layer;  // the other layers have a dense MLP
};

struct DecoderConfig {
    int64_t vocabulary = 0;
    int64_t width = 0;
    int64_t layers = 0;
    int64_t heads = 0;
    int64_t key_heads = 0;
    int64_t head_size = 0;
    int64_t mlp_width = 0;
    float norm_eps = 0;
    bool qk_norm = false;
    bool tied = false;
    int32_t padding_id = -1;  // look-ups give this row of the embedding no gradient
    float init_deviation = 0;
    RopeConfig rope;
    std::optional<ExpertsConfig> experts;
};

struct VisionConfig {
    int64_t width = 0;
    int64_t blocks = 0;
    int64_t heads = 0;
    int64_t mlp_width = 0;
    bool exact_gelu = false;  // in the blocks; the mergers' always is
    int64_t patch = 0;
    int64_t frames = 0;
    int64_t merge = 0;
    int64_t table_side = 0;
    std::vector<int64_t> deepstack_taps;  // ascending
    float init_deviation = 0;
    RopeConfig rope;
    int32_t image_token = 0;
    int32_t start_token = 0;
    int32_t end_token = 0;

    int64_t patch_values() const { return 3 * frames * patch * patch; }
};

struct ModelConfig {
    std::string type;                 // qwen3_vl, qwen3_vl_moe, qwen3, qwen3_moe or llama
    std::string stored_dtype;         // as config.json spells it; empty if it does not say
    std::vector<int32_t> end_tokens;  // from generation_config.json, or else from config.json
    DecoderConfig decoder;
    std::optional<VisionConfig> vision;

    // Refuses any option that would change the arithmetic and is not implemented.
    static ModelConfig load(const fs::path& model_folder, bool training);

    // Where the decoder's tensors are in a checkpoint.
    std::string decoder_prefix() const { return vision ? "model.language_model" : "model"; }
};

}  // namespace titanite
