#include "model/config/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/json.h"
#include "model/config/families.h"

namespace titanite {
namespace {

using List = std::vector<int64_t>;

constexpr int64_t largest_size = 1 << 24;
constexpr int64_t largest_count = 4096;  // of layers, heads or experts, and of a head's size

void check_divides(const JsonConfig& settings, const std::string& key, int64_t divisor, const std::string& other,
                   int64_t whole) {
    if (whole % divisor != 0)
        throw InputError("{} is {}, which does not divide {} ({})", settings.place(key), divisor, other, whole);
}

std::optional<ExpertsConfig> read_experts(const JsonConfig& text, const Family& family, int64_t layers) {
    const std::string count_key = text.has("num_local_experts") ? "num_local_experts" : "num_experts";
    if (family.moe == Moe::none || (family.moe == Moe::some_layers && text.get<int64_t>(count_key) == 0))
        return std::nullopt;
    ExpertsConfig experts;
    experts.count = text.count(count_key, largest_count);
    experts.per_token = text.count("num_experts_per_tok", experts.count);
    experts.width = text.count("moe_intermediate_size", largest_size);
    experts.normalize = family.always_normalizes || text.get("norm_topk_prob", false);
    experts.may_be_transposed = family.transposes_experts;
    if (family.moe == Moe::shared_expert) {
        experts.shared_width = text.count("shared_expert_intermediate_size", largest_size, 512);
        experts.in_layer.assign(layers, true);
        return experts;
    }
    const auto dense = text.get<List>("mlp_only_layers", {});
    const int64_t step = text.count("decoder_sparse_step", largest_count, 1);
    for (int64_t layer = 0; layer < layers; layer++) {
        experts.in_layer.push_back((layer + 1) % step == 0 &&
                                   std::find(dense.begin(), dense.end(), layer) == dense.end());
    }
    return experts;
}

void refuse_unimplemented(const JsonConfig& text, const Family& family) {
    text.allow_only("hidden_act", {"silu", "swish"});
    if (!family.qkv_bias) text.allow_only("attention_bias", {false});
    text.allow_only("mlp_bias", {false});
    text.allow_only("is_causal", {true});
}

void refuse_unimplemented_in_training(const JsonConfig& text, const Family& family) {
    if (text.get("attention_dropout", 0.0) != 0)
        throw InputError("{}: dropout is not implemented; set it to 0", text.place("attention_dropout"));
    if (family.moe != Moe::none && text.get("output_router_logits", false) &&
        text.get("router_aux_loss_coef", 1e-3) != 0) {
        throw InputError("{} asks for the router's balancing loss, which is not implemented; set it to false",
                         text.place("output_router_logits"));
    }
}

std::vector<int32_t> read_end_tokens(const JsonConfig& settings) {
    const std::string key = "eos_token_id";
    if (!settings.has(key)) return {};
    const List ids = settings.json()[key].is_array() ? settings.get<List>(key) : List{settings.get<int64_t>(key)};
    std::vector<int32_t> tokens;
    std::copy_if(ids.begin(), ids.end(), std::back_inserter(tokens),
                 [](int64_t id) { return id >= 0 && id < largest_size; });
    return tokens;
}

DecoderConfig read_decoder(const JsonConfig& text, const Family& family) {
    refuse_unimplemented(text, family);
    const FamilyDefaults& defaults = family.defaults;
    DecoderConfig config;
    config.vocabulary = text.count("vocab_size", largest_size);
    config.width = text.count("hidden_size", largest_size);
    config.layers = text.count("num_hidden_layers", largest_count);
    config.heads = text.count("num_attention_heads", largest_count);
    const bool says_null = text.json().contains("num_key_value_heads");
    config.key_heads = text.count("num_key_value_heads", largest_count,
                                  says_null || defaults.key_heads == 0 ? config.heads : defaults.key_heads);
    check_divides(text, "num_key_value_heads", config.key_heads, "num_attention_heads", config.heads);
    config.head_size = text.count("head_dim", largest_count,
                                  defaults.head_size > 0 ? defaults.head_size : config.width / config.heads);
    if (config.head_size % 2 != 0)
        throw InputError("{} is {}, but RoPE needs an even number", text.place("head_dim"), config.head_size);
    if (family.moe != Moe::shared_expert) config.mlp_width = text.count("intermediate_size", largest_size);
    config.norm_eps = static_cast<float>(text.positive("rms_norm_eps", 1e-6));
    config.zero_centred_norms = family.zero_centred_norms;
    config.qkv_bias = family.qkv_bias;
    config.qk_norm = family.qk_norm;
    config.gated_attention = family.gated_attention;
    config.init_deviation = static_cast<float>(text.get("initializer_range", 0.02));
    config.rope = decoder_rope(text, config.head_size, family);
    config.mixers = read_mixers(text, family, config.layers);
    if (std::ranges::any_of(config.mixers, &MixerConfig::delta_net)) config.delta_net = read_delta_net(text);
    config.experts = read_experts(text, family, config.layers);
    if (text.has("pad_token_id")) {
        const auto id = text.get<int64_t>("pad_token_id");  // as in PyTorch, a negative one counts from the end
        if (id < -config.vocabulary || id >= config.vocabulary)
            throw InputError("{} is {}, which is outside the vocabulary", text.place("pad_token_id"), id);
        config.padding_id = static_cast<int32_t>(id < 0 ? id + config.vocabulary : id);
    } else if (!text.json().contains("pad_token_id") && defaults.padding_id < config.vocabulary) {
        config.padding_id = static_cast<int32_t>(defaults.padding_id);
    }
    return config;
}

List read_taps(const JsonConfig& vision, int64_t blocks, int64_t layers) {
    const std::string key = "deepstack_visual_indexes";
    auto taps = vision.get<List>(key, {8, 16, 24});
    const bool ascending = std::adjacent_find(taps.begin(), taps.end(), std::greater_equal()) == taps.end();
    if (!ascending || (!taps.empty() && (taps.front() < 0 || taps.back() >= blocks))) {
        throw InputError("{} must name ViT blocks from 0 to {}, in ascending order", vision.place(key), blocks - 1);
    }
    if (std::ssize(taps) > layers)
        throw InputError("{} has more entries than the decoder has layers ({})", vision.place(key), layers);
    return taps;
}

VisionConfig read_vision(const JsonConfig& top, const Family& family, const DecoderConfig& decoder) {
    const JsonConfig vision = top.child("vision_config");
    vision.allow_only("in_channels", {3});
    vision.allow_only("hidden_act", {"gelu_pytorch_tanh", "gelu_new", "gelu"});
    if (vision.get<int64_t>("out_hidden_size") != decoder.width) {
        throw InputError("{} must equal text_config.hidden_size ({})", vision.place("out_hidden_size"), decoder.width);
    }
    VisionConfig config;
    config.width = vision.count("hidden_size", largest_size);
    config.blocks = vision.count("depth", largest_count);
    config.heads = vision.count("num_heads", largest_count);
    check_divides(vision, "num_heads", config.heads, "hidden_size", config.width);
    config.mlp_width = vision.count("intermediate_size", largest_size);
    config.exact_gelu = vision.get<std::string>("hidden_act", "") == "gelu";
    config.patch = vision.count("patch_size", 256, 16);
    config.frames = vision.count("temporal_patch_size", 16, 2);
    config.merge = vision.count("spatial_merge_size", 16, 2);
    const int64_t positions = vision.count("num_position_embeddings", largest_size, 2304);
    config.table_side = std::llround(std::sqrt(positions));
    if (config.table_side * config.table_side != positions) {
        throw InputError("{} is {}, and must be a square", vision.place("num_position_embeddings"), positions);
    }
    if (family.vision == Vision::deepstack) config.deepstack_taps = read_taps(vision, config.blocks, decoder.layers);
    config.init_deviation = static_cast<float>(vision.get("initializer_range", 0.02));
    config.rope = vision_rope(vision, config.width / config.heads);
    const int64_t start = family.defaults.vision_start_token;
    config.image_token = static_cast<int32_t>(top.get<int64_t>("image_token_id", start + 3));
    config.start_token = static_cast<int32_t>(top.get<int64_t>("vision_start_token_id", start));
    config.end_token = static_cast<int32_t>(top.get<int64_t>("vision_end_token_id", start + 1));
    return config;
}

}  // namespace

ModelConfig ModelConfig::load(const fs::path& model_folder, bool training) {
    const JsonConfig top(model_folder / "config.json");
    ModelConfig config;
    config.type = top.get<std::string>("model_type");
    if (config.type == RecommenderConfig::model_type) {
        config.recommender = RecommenderConfig::read(top);
        return config;
    }
    const Family* family = find_family(config.type);
    if (family == nullptr) {
        std::vector<std::string_view> types;
        for (const Family& known : families) types.push_back(known.type);
        types.emplace_back(RecommenderConfig::model_type);
        throw InputError("{} is \"{:.80}\", an unknown architecture; titanite has {}", top.place("model_type"),
                         config.type, fmt::join(types, ", "));
    }
    top.allow_only("quantization_config", {});
    const JsonConfig text = family->vision != Vision::none ? top.child("text_config") : top;
    if (training) refuse_unimplemented_in_training(text, *family);
    config.decoder = read_decoder(text, *family);
    config.decoder.tied = top.get("tie_word_embeddings", family->defaults.tied);  // text_config's does not count
    config.has_mtp = family->has_mtp;
    if (family->vision != Vision::none) config.vision = read_vision(top, *family, config.decoder);
    for (const JsonConfig* settings : {&text, &top}) {
        config.stored_dtype = settings->get("dtype", settings->get("torch_dtype", config.stored_dtype));
    }
    const fs::path generation = model_folder / "generation_config.json";
    config.end_tokens = read_end_tokens(fs::exists(generation) ? JsonConfig(generation) : text);
    return config;
}

}  // namespace titanite
