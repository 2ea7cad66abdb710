// The families of models, each a row of facts: how it differs from Llama. config.cpp turns a row and a config.json into
// a ModelConfig, so that the layers ask about features and never about names.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

namespace titanite {

// Which layers see only the last `sliding_window` tokens, unless `layer_types` says. The last two need
// `use_sliding_window` as well.
enum class Windows { none, all_layers, from_max_window_layers, layers_without_rope };

enum class Moe {
    none,
    some_layers,    // as `decoder_sparse_step` and `mlp_only_layers` say
    shared_expert,  // every layer, with one more expert that every token goes through
};

enum class Vision { none, plain, deepstack };

// What transformers takes for a key that config.json lacks.
struct FamilyDefaults {
    int64_t head_size = 0;  // 0: width / heads
    int64_t key_heads = 0;  // 0: as many as query heads
    double theta = 1e4;
    double rotary_share = 1;  // only a family with less than 1 reads `partial_rotary_factor`
    std::array<int64_t, 3> mrope_section{24, 20, 20};
    int64_t window = 4096;
    int64_t context = 32768;
    bool tied = false;
    int64_t padding_id = -1;
    int64_t vision_start_token = 151652;  // the end's is the next, and an image's the third after
};

struct Family {
    std::string_view type;  // model_type
    bool qkv_bias = false;
    bool qk_norm = false;
    bool zero_centred_norms = false;
    bool gated_attention = false;
    bool delta_net = false;   // in the layers whose type is linear_attention
    bool skips_rope = false;  // in the layers that `no_rope_layers` marks
    bool has_mtp = false;     // checkpoints may hold a layer for multi-token prediction
    Windows windows = Windows::none;
    Moe moe = Moe::none;
    bool always_normalizes = false;   // the router's weights, whatever `norm_topk_prob` says
    bool transposes_experts = false;  // transformers also reads fused experts that are stored (in, out)
    Vision vision = Vision::none;
    FamilyDefaults defaults;
};

// Qwen3.5 has four forms, which share the rest.
constexpr Family qwen3_5_form(std::string_view type, Moe moe, Vision vision) {
    return {.type = type,
            .qk_norm = true,
            .zero_centred_norms = true,
            .gated_attention = true,
            .delta_net = true,
            .has_mtp = true,
            .moe = moe,
            .always_normalizes = true,
            .vision = vision,
            .defaults = {.head_size = 256,
                         .key_heads = moe == Moe::none ? 4 : 2,
                         .rotary_share = 0.25,
                         .mrope_section = {11, 11, 10},
                         .vision_start_token = 248053}};
}

inline constexpr std::array families{
    Family{.type = "llama", .defaults = {.context = 2048}},
    Family{.type = "mistral", .windows = Windows::all_layers, .defaults = {.key_heads = 8, .context = 131072}},
    Family{.type = "smollm3",
           .skips_rope = true,
           .windows = Windows::layers_without_rope,
           .defaults = {.key_heads = 4, .theta = 2e6, .window = 0, .tied = true, .padding_id = 128004}},
    Family{
        .type = "qwen2", .qkv_bias = true, .windows = Windows::from_max_window_layers, .defaults = {.key_heads = 32}},
    Family{.type = "qwen3", .qk_norm = true, .defaults = {.head_size = 128, .key_heads = 32}},
    Family{.type = "qwen3_moe", .qk_norm = true, .moe = Moe::some_layers, .defaults = {.key_heads = 4}},
    Family{.type = "qwen3_vl",
           .qk_norm = true,
           .vision = Vision::deepstack,
           .defaults = {.head_size = 128, .key_heads = 32, .theta = 5e5, .context = 128000}},
    Family{.type = "qwen3_vl_moe",
           .qk_norm = true,
           .moe = Moe::some_layers,
           .always_normalizes = true,
           .transposes_experts = true,
           .vision = Vision::deepstack,
           .defaults = {.key_heads = 16, .theta = 5e5, .context = 128000}},
    qwen3_5_form("qwen3_5", Moe::none, Vision::plain),
    qwen3_5_form("qwen3_5_text", Moe::none, Vision::none),
    qwen3_5_form("qwen3_5_moe", Moe::shared_expert, Vision::plain),
    qwen3_5_form("qwen3_5_moe_text", Moe::shared_expert, Vision::none),
};

// Null if there is none.
inline const Family* find_family(std::string_view type) {
    const auto* found = std::ranges::find(families, type, &Family::type);
    return found != families.end() ? found : nullptr;
}

}  // namespace titanite
