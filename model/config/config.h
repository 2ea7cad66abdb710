// A model's architecture, from config.json in its old or new spelling. Beside each field stand its key there, and the
// letter that stands for it in the shapes of model/ and kernels/.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/files.h"
#include "model/config/mixer_config.h"
#include "model/config/rope_config.h"
#include "model/recommender/config.h"

namespace titanite {

struct ExpertsConfig {
    int64_t count = 0;               // num_experts: E
    int64_t per_token = 0;           // num_experts_per_tok: k, as in top-k
    int64_t width = 0;               // moe_intermediate_size: I
    bool normalize = false;          // norm_topk_prob
    std::vector<bool> in_layer;      // the other layers have a dense MLP
    int64_t shared_width = 0;        // shared_expert_intermediate_size; 0 if there is no such expert
    bool may_be_transposed = false;  // in a checkpoint: see Family::transposes_experts
};

struct DecoderConfig {
    int64_t vocabulary = 0;           // vocab_size: V
    int64_t width = 0;                // hidden_size: H
    int64_t layers = 0;               // num_hidden_layers
    int64_t heads = 0;                // num_attention_heads: Hq
    int64_t key_heads = 0;            // num_key_value_heads: Hk. Fewer than Hq is grouped-query attention (GQA)
    int64_t head_size = 0;            // head_dim: d
    int64_t mlp_width = 0;            // intermediate_size: I
    float norm_eps = 0;               // rms_norm_eps
    bool zero_centred_norms = false;  // Qwen3.5's RMSNorms multiply by 1 + weight
    bool qkv_bias = false;            // Qwen2's
    bool qk_norm = false;             // Qwen3's RMSNorm of each query and key head
    bool gated_attention = false;     // Qwen3.5's: q_proj also makes a gate for attention's result
    bool tied = false;                // tie_word_embeddings
    int32_t padding_id = -1;          // pad_token_id: look-ups give this row of the embedding no gradient
    float init_deviation = 0;         // initializer_range
    RopeConfig rope;
    std::vector<MixerConfig> mixers;  // for each layer
    std::optional<DeltaNetConfig> delta_net;
    std::optional<ExpertsConfig> experts;
};

struct VisionConfig {
    int64_t width = 0;                    // hidden_size: D
    int64_t blocks = 0;                   // depth
    int64_t heads = 0;                    // num_heads
    int64_t mlp_width = 0;                // intermediate_size
    bool exact_gelu = false;              // hidden_act, in the blocks; the mergers' always is
    int64_t patch = 0;                    // patch_size
    int64_t frames = 0;                   // temporal_patch_size
    int64_t merge = 0;                    // spatial_merge_size
    int64_t table_side = 0;               // the square root of num_position_embeddings
    std::vector<int64_t> deepstack_taps;  // deepstack_visual_indexes, ascending
    float init_deviation = 0;             // initializer_range
    RopeConfig rope;
    int32_t image_token = 0;  // image_token_id
    int32_t start_token = 0;  // vision_start_token_id
    int32_t end_token = 0;    // vision_end_token_id

    int64_t patch_values() const { return 3 * frames * patch * patch; }
};

struct ModelConfig {
    std::string type;                 // model_type: see families.h
    std::string stored_dtype;         // as config.json spells it; empty if it does not say
    std::vector<int32_t> end_tokens;  // from generation_config.json, or else from config.json
    bool has_mtp = false;             // the checkpoint may hold tensors for multi-token prediction
    DecoderConfig decoder;
    std::optional<VisionConfig> vision;
    std::optional<RecommenderConfig> recommender;  // instead of both

    // Refuses any option that would change the arithmetic and is not implemented.
    static ModelConfig load(const fs::path& model_folder, bool training);

    // Where the decoder's tensors are in a checkpoint.
    std::string decoder_prefix() const { return vision ? "model.language_model" : "model"; }
};

}  // namespace titanite
