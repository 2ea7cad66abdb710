#include "model/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "core/json.h"

namespace titanite {
namespace {

using List = std::vector<int64_t>;

constexpr int64_t largest_size = 1 << 24;
constexpr int64_t largest_count = 4096;  // of layers, heads or experts, and of a head's size

// What differs between the families, with the values that transformers gives to missing keys.
struct Family {
    std::string_view type;
    bool vision;
    bool experts;
    int64_t head_size;  // 0: width / heads
    int64_t key_heads;  // 0: as many as query heads
    double theta;
};
constexpr std::array families{
    Family{"qwen3_vl", true, false, 128, 32, 5e5}, Family{"qwen3_vl_moe", true, true, 0, 16, 5e5},
    Family{"qwen3", false, false, 128, 32, 1e4},   Family{"qwen3_moe", false, true, 0, 4, 1e4},
    Family{"llama", false, false, 0, 0, 1e4},
};

// Without a fallback, the key is needed.
int64_t size_at(const Settings& settings, const std::string& key, int64_t most, std::optional<int64_t> fallback = {}) {
    const auto value = fallback ? settings.get<int64_t>(key, *fallback) : settings.get<int64_t>(key);
    if (value < 1 || value > most)
        throw InputError("{} is {}, and must be from 1 to {}", settings.place(key), value, most);
    return value;
}

double positive_at(const Settings& settings, const std::string& key, std::optional<double> fallback = {}) {
    const double value = fallback ? settings.get<double>(key, *fallback) : settings.get<double>(key);
    if (value <= 0) throw InputError("{} is {}, and must be above 0", settings.place(key), value);
    return value;
}

// The key must be missing, or have one of these values.
void allow_only(const Settings& settings, const std::string& key, const std::vector<Json>& values) {
    if (!settings.has(key) || std::find(values.begin(), values.end(), settings.json()[key]) != values.end()) return;
    throw InputError("{} is {:.80}, which is not implemented; {}", settings.place(key), settings.json()[key].dump(),
                     values.empty() ? "use a checkpoint without it" : "titanite has " + Json(values).dump());
}

void check_divides(const Settings& settings, const std::string& key, int64_t divisor, const std::string& other,
                   int64_t whole) {
    if (whole % divisor != 0)
        throw InputError("{} is {}, which does not divide {} ({})", settings.place(key), divisor, other, whole);
}

// Old files have `rope_theta` beside `rope_scaling`; new ones keep it all in `rope_parameters`.
struct RopeSettings {
    RopeSettings(const Settings& parent, double default_theta, const std::vector<Json>& types)
        : own(find(parent)),
          theta(positive_at(own.has("rope_theta") ? own : parent, "rope_theta", default_theta)),
          type(own.get<std::string>("rope_type", own.get<std::string>("type", "default"))) {
        allow_only(own, own.has("rope_type") ? "rope_type" : "type", types);
        allow_only(own, "partial_rotary_factor", {1});
        allow_only(parent, "partial_rotary_factor", {1});
    }

    static Settings find(const Settings& parent) {
        for (const char* key : {"rope_scaling", "rope_parameters"}) {
            if (parent.has(key) && !parent.json()[key].empty()) return parent.child(key);
        }
        return {Json::object(), parent.place("rope_parameters.")};
    }

    // theta^(-j / count), rounded as transformers rounds it, since long positions magnify the last bit.
    std::vector<float> frequencies(int64_t count) const {
        std::vector<float> result(count);
        for (int64_t j = 0; j < count; j++)
            result[j] = 1 / std::pow(static_cast<float>(theta), static_cast<float>(j) / count);
        return result;
    }

    Settings own;
    double theta;
    std::string type;
};

// Llama 3 slows by `factor` the pairs that turn only a few times within its original context, and blends in between.
void slow_down_long_waves(std::vector<float>& frequencies, const Settings& rope, const Settings& text) {
    const double factor = positive_at(rope, "factor");
    const double low = positive_at(rope, "low_freq_factor");
    const double high = positive_at(rope, "high_freq_factor");
    const std::string key = "original_max_position_embeddings";
    const double context = rope.has(key) ? positive_at(rope, key) : positive_at(text, "max_position_embeddings");
    for (float& frequency : frequencies) {
        const double turns = context * frequency / (2 * std::numbers::pi);
        const double kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
        frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
    }
}

RopeConfig decoder_rope(const Settings& text, const Family& family, int64_t head_size) {
    const RopeSettings rope(text, family.theta, {"default", "llama3"});
    RopeConfig config{rope.frequencies(head_size / 2), std::vector<int32_t>(head_size / 2)};
    if (rope.type == "llama3") slow_down_long_waves(config.frequencies, rope.own, text);
    if (!family.vision) return config;

    // M-RoPE deals the pairs out to time, row and column in turn, until the last two have had their sections.
    allow_only(rope.own, "mrope_interleaved", {true});
    const auto sections = rope.own.get<List>("mrope_section", {24, 20, 20});
    if (sections.size() != 3) throw InputError("{} must have three numbers", rope.own.place("mrope_section"));
    for (int32_t j = 0; j < head_size / 2; j++) config.axes[j] = j / 3 < sections[j % 3] ? j % 3 : 0;
    return config;
}

std::optional<ExpertsConfig> read_experts(const Settings& text, const Family& family, int64_t layers) {
    const std::string count_key = text.has("num_local_experts") ? "num_local_experts" : "num_experts";
    if (!family.experts || text.get<int64_t>(count_key) == 0) return std::nullopt;
    ExpertsConfig experts;
    experts.count = size_at(text, count_key, largest_count);
    experts.per_token = size_at(text, "num_experts_per_tok", experts.count);
    experts.width = size_at(text, "moe_intermediate_size", largest_size);
    experts.normalize = family.vision || text.get("norm_topk_prob", false);  // Qwen3-VL ignores the key
    const auto dense = text.get<List>("mlp_only_layers", {});
    const int64_t step = size_at(text, "decoder_sparse_step", largest_count, 1);
    for (int64_t layer = 0; layer < layers; layer++) {
        experts.in_layer.push_back((layer + 1) % step == 0 &&
                                   std::find(dense.begin(), dense.end(), layer) == dense.end());
    }
    return experts;
}

void refuse_unimplemented(const Settings& text) {
    allow_only(text, "hidden_act", {"silu", "swish"});
    allow_only(text, "attention_bias", {false});
    allow_only(text, "mlp_bias", {false});
    allow_only(text, "is_causal", {true});
    // The window has a default, so only a null one turns this switch off.
    if (text.has("sliding_window") || !text.json().contains("sliding_window"))
        allow_only(text, "use_sliding_window", {false});
    if (!text.has("layer_types")) return;
    for (const Json& type : text.json()["layer_types"])
        allow_only({{{"layer_types", type}}, text.place("")}, "layer_types", {"full_attention"});
}

void refuse_unimplemented_in_training(const Settings& text, const Family& family) {
    if (text.get("attention_dropout", 0.0) != 0)
        throw InputError("{}: dropout is not implemented; set it to 0", text.place("attention_dropout"));
    if (family.experts && text.get("output_router_logits", false) && text.get("router_aux_loss_coef", 1e-3) != 0) {
        throw InputError("{} asks for the router's balancing loss, which is not implemented; set it to false",
                         text.place("output_router_logits"));
    }
}

std::vector<int32_t> read_end_tokens(const Settings& settings) {
    const std::string key = "eos_token_id";
    if (!settings.has(key)) return {};
    const List ids = settings.json()[key].is_array() ? settings.get<List>(key) : List{settings.get<int64_t>(key)};
    std::vector<int32_t> tokens;
    std::copy_if(ids.begin(), ids.end(), std::back_inserter(tokens),
                 [](int64_t id) { return id >= 0 && id < largest_size; });
    return tokens;
}

DecoderConfig read_decoder(const Settings& text, const Family& family) {
    refuse_unimplemented(text);
    DecoderConfig config;
    config.vocabulary = size_at(text, "vocab_size", largest_size);
    config.width = size_at(text, "hidden_size", largest_size);
    config.layers = size_at(text, "num_hidden_layers", largest_count);
    config.heads = size_at(text, "num_attention_heads", largest_count);
    const bool says_null = text.json().contains("num_key_value_heads");
    config.key_heads = size_at(text, "num_key_value_heads", largest_count,
                               says_null || family.key_heads == 0 ? config.heads : family.key_heads);
    check_divides(text, "num_key_value_heads", config.key_heads, "num_attention_heads", config.heads);
    config.head_size =
        size_at(text, "head_dim", largest_count, family.head_size > 0 ? family.head_size : config.width / config.heads);
    if (config.head_size % 2 != 0)
        throw InputError("{} is {}, but RoPE needs an even number", text.place("head_dim"), config.head_size);
    config.mlp_width = size_at(text, "intermediate_size", largest_size);
    config.norm_eps = static_cast<float>(positive_at(text, "rms_norm_eps", 1e-6));
    config.qk_norm = family.type != "llama";
    config.init_deviation = static_cast<float>(text.get("initializer_range", 0.02));
    config.rope = decoder_rope(text, family, config.head_size);
    config.experts = read_experts(text, family, config.layers);
    if (text.has("pad_token_id")) {
        const auto id = text.get<int64_t>("pad_token_id");  // as in PyTorch, a negative one counts from the end
        if (id < -config.vocabulary || id >= config.vocabulary)
            throw InputError("{} is {}, which is outside the vocabulary", text.place("pad_token_id"), id);
        config.padding_id = static_cast<int32_t>(id < 0 ? id + config.vocabulary : id);
    }
    return config;
}

// The first half of the pairs follow the patch's row, and the second half, at the same frequencies, its column.
RopeConfig vision_rope(const Settings& vision, int64_t head_size) {
    if (head_size % 4 != 0) {
        throw InputError("{} makes heads of {}, but 2-D RoPE needs a multiple of 4", vision.place("num_heads"),
                         head_size);
    }
    const std::vector<float> frequencies = RopeSettings(vision, 1e4, {"axial", "default"}).frequencies(head_size / 4);
    RopeConfig config;
    for (const int32_t axis : {0, 1}) {
        config.frequencies.insert(config.frequencies.end(), frequencies.begin(), frequencies.end());
        config.axes.insert(config.axes.end(), frequencies.size(), axis);
    }
    return config;
}

List read_taps(const Settings& vision, int64_t blocks, int64_t layers) {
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

VisionConfig read_vision(const Settings& top, const DecoderConfig& decoder) {
    const Settings vision = top.child("vision_config");
    allow_only(vision, "in_channels", {3});
    allow_only(vision, "hidden_act", {"gelu_pytorch_tanh", "gelu_new", "gelu"});
    if (vision.get<int64_t>("out_hidden_size") != decoder.width) {
        throw InputError("{} must equal text_config.hidden_size ({})", vision.place("out_hidden_size"), decoder.width);
    }
    VisionConfig config;
    config.width = size_at(vision, "hidden_size", largest_size);
    config.blocks = size_at(vision, "depth", largest_count);
    config.heads = size_at(vision, "num_heads", largest_count);
    check_divides(vision, "num_heads", config.heads, "hidden_size", config.width);
    config.mlp_width = size_at(vision, "intermediate_size", largest_size);
    config.exact_gelu = vision.get<std::string>("hidden_act", "") == "gelu";
    config.patch = size_at(vision, "patch_size", 256, 16);
    config.frames = size_at(vision, "temporal_patch_size", 16, 2);
    config.merge = size_at(vision, "spatial_merge_size", 16, 2);
    const int64_t positions = size_at(vision, "num_position_embeddings", largest_size, 2304);
    config.table_side = std::llround(std::sqrt(positions));
    if (config.table_side * config.table_side != positions) {
        throw InputError("{} is {}, and must be a square", vision.place("num_position_embeddings"), positions);
    }
    config.deepstack_taps = read_taps(vision, config.blocks, decoder.layers);
    config.init_deviation = static_cast<float>(vision.get("initializer_range", 0.02));
    config.rope = vision_rope(vision, config.width / config.heads);
    config.image_token = static_cast<int32_t>(top.get<int64_t>("image_token_id", 151655));
    config.start_token = static_cast<int32_t>(top.get<int64_t>("vision_start_token_id", 151652));
    config.end_token = static_cast<int32_t>(top.get<int64_t>("vision_end_token_id", 151653));
    return config;
}

}  // namespace

ModelConfig ModelConfig::load(const fs::path& model_folder, bool training) {
    const Settings top(model_folder / "config.json");
    ModelConfig config;
    config.type = top.get<std::string>("model_type");
    const auto* family =
        std::find_if(families.begin(), families.end(), [&](const Family& known) { return known.type == config.type; });
    if (family == families.end()) {
        throw InputError(
            "{} is \"{:.80}\", an unknown architecture; titanite has qwen3_vl, qwen3_vl_moe, qwen3, qwen3_moe and "
            "llama",
            top.place("model_type"), config.type);
    }
    allow_only(top, "quantization_config", {});
    const Settings text = family->vision ? top.child("text_config") : top;
    if (training) refuse_unimplemented_in_training(text, *family);
    config.decoder = read_decoder(text, *family);
    config.decoder.tied = top.get("tie_word_embeddings", false);  // text_config may have one too, which does not count
    if (family->vision) config.vision = read_vision(top, config.decoder);
    for (const Settings* settings : {&text, &top}) {
        config.stored_dtype = settings->get("dtype", settings->get("torch_dtype", config.stored_dtype));
    }
    const fs::path generation = model_folder / "generation_config.json";
    config.end_tokens = read_end_tokens(fs::exists(generation) ? Settings(generation) : text);
    return config;
}

}  // namespace titanite
