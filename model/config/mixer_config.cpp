#include "model/config/mixer_config.h"

#include "core/json.h"
#include "model/config/families.h"

namespace titanite {
namespace {

constexpr int64_t most_in_mixer = 4096;  // layers, heads, or columns of a head

// 0 if the model has none. The window has a default, so only a null one turns it off.
int64_t read_window(const JsonConfig& text, const Family& family) {
    const std::string key = "sliding_window";
    if (!text.has(key) && (text.json().contains(key) || family.defaults.window == 0)) return 0;
    if (family.windows == Windows::none) text.allow_only("use_sliding_window", {false});
    if (family.windows != Windows::all_layers && !text.get("use_sliding_window", false)) return 0;
    return text.count(key, 1 << 30, family.defaults.window);
}

bool has_rope(const JsonConfig& text, const Family& family, int64_t layer) {
    const std::string key = "no_rope_layers";  // despite its name, 1 means RoPE
    if (!family.skips_rope) return true;
    if (!text.has(key)) return (layer + 1) % text.count("no_rope_layer_interval", most_in_mixer, 4) != 0;
    const auto marks = text.get<std::vector<int64_t>>(key);
    if (layer >= std::ssize(marks)) throw InputError("{} must have an entry for each layer", text.place(key));
    return marks[layer] != 0;
}

// What transformers fills `layer_types` with.
std::string usual_layer_type(const JsonConfig& text, const Family& family, int64_t layer, int64_t window) {
    if (family.delta_net && (layer + 1) % text.count("full_attention_interval", most_in_mixer, 4) != 0)
        return "linear_attention";
    const bool slides =
        family.windows == Windows::all_layers ||
        (family.windows == Windows::from_max_window_layers && layer >= text.get<int64_t>("max_window_layers", 28)) ||
        (family.windows == Windows::layers_without_rope && !has_rope(text, family, layer));
    return slides && window > 0 ? "sliding_attention" : "full_attention";
}

std::vector<std::string> read_layer_types(const JsonConfig& text, const Family& family, int64_t layers,
                                          int64_t window) {
    const std::string key = "layer_types";
    std::vector<std::string> types;
    if (!text.has(key)) {
        for (int64_t layer = 0; layer < layers; layer++) types.push_back(usual_layer_type(text, family, layer, window));
        return types;
    }
    std::vector<Json> known{"full_attention"};
    if (family.delta_net) known.emplace_back("linear_attention");
    if (window > 0) known.emplace_back("sliding_attention");
    for (const Json& type : text.json()[key]) {
        const JsonConfig entry({{key, type}}, text.place(""));
        entry.allow_only(key, known);
        types.push_back(entry.get<std::string>(key));
    }
    if (std::ssize(types) != layers)
        throw InputError("{} has {} entries, and num_hidden_layers is {}", text.place(key), types.size(), layers);
    return types;
}

}  // namespace

std::vector<MixerConfig> read_mixers(const JsonConfig& text, const Family& family, int64_t layers) {
    const int64_t window = read_window(text, family);
    std::vector<MixerConfig> mixers;
    for (const std::string& type : read_layer_types(text, family, layers, window)) {
        mixers.push_back({.delta_net = type == "linear_attention",
                          .window = type == "sliding_attention" ? window : 0,
                          .rope = has_rope(text, family, std::ssize(mixers))});
    }
    return mixers;
}

DeltaNetConfig read_delta_net(const JsonConfig& text) {
    const DeltaNetConfig config{.key_heads = text.count("linear_num_key_heads", most_in_mixer, 16),
                                .value_heads = text.count("linear_num_value_heads", most_in_mixer, 32),
                                .key_size = text.count("linear_key_head_dim", most_in_mixer, 128),
                                .value_size = text.count("linear_value_head_dim", most_in_mixer, 128),
                                .taps = text.count("linear_conv_kernel_dim", 8, 4)};
    if (config.value_heads % config.key_heads != 0) {
        throw InputError("{} is {}, which does not divide linear_num_value_heads ({})",
                         text.place("linear_num_key_heads"), config.key_heads, config.value_heads);
    }
    return config;
}

}  // namespace titanite
