#include "model/config/rope_config.h"

#include <cmath>
#include <numbers>

#include "core/json.h"
#include "model/config/families.h"

namespace titanite {
namespace {

// Old files have `rope_theta` beside `rope_scaling`; new ones keep it all in `rope_parameters`.
struct RopeSettings {
    RopeSettings(const JsonConfig& parent, double default_theta, const std::vector<Json>& types,
                 bool may_be_partial = false)
        : own(find(parent)),
          theta((own.has("rope_theta") ? own : parent).positive("rope_theta", default_theta)),
          type(own.get<std::string>("rope_type", own.get<std::string>("type", "default"))) {
        own.allow_only(own.has("rope_type") ? "rope_type" : "type", types);
        if (may_be_partial) return;
        own.allow_only("partial_rotary_factor", {1});
        parent.allow_only("partial_rotary_factor", {1});
    }

    static JsonConfig find(const JsonConfig& parent) {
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

    JsonConfig own;
    double theta;
    std::string type;
};

// Llama 3 slows by `factor` the pairs that turn only a few times within its original context, and blends in between.
void slow_down_long_waves(std::vector<float>& frequencies, const JsonConfig& rope, const JsonConfig& text) {
    const double factor = rope.positive("factor");
    const double low = rope.positive("low_freq_factor");
    const double high = rope.positive("high_freq_factor");
    const std::string key = "original_max_position_embeddings";
    const double context = rope.has(key) ? rope.positive(key) : text.positive("max_position_embeddings");
    for (float& frequency : frequencies) {
        const double turns = context * frequency / (2 * std::numbers::pi);
        const double kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
        frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
    }
}

int64_t turning_pairs(const JsonConfig& rope, const JsonConfig& text, int64_t head_size, double default_share) {
    const std::string key = "partial_rotary_factor";
    const JsonConfig& holder = rope.has(key) ? rope : text;
    const double share = holder.positive(key, default_share);
    const auto columns = static_cast<int64_t>(static_cast<double>(head_size) * std::min(share, 1.0));
    if (share > 1 || columns == 0 || columns % 2 != 0) {
        throw InputError("{} is {}, but RoPE needs an even number of a head's {} columns", holder.place(key), share,
                         head_size);
    }
    return columns / 2;
}

}  // namespace

RopeConfig decoder_rope(const JsonConfig& text, int64_t head_size, const Family& family) {
    const FamilyDefaults& defaults = family.defaults;
    const RopeSettings rope(text, defaults.theta, {"default", "llama3"}, defaults.rotary_share < 1);
    const int64_t pairs = turning_pairs(rope.own, text, head_size, defaults.rotary_share);
    RopeConfig config{rope.frequencies(pairs), std::vector<int32_t>(pairs)};
    if (rope.type == "llama3") slow_down_long_waves(config.frequencies, rope.own, text);
    if (family.vision == Vision::none) return config;

    // M-RoPE deals the pairs out to time, row and column in turn, until the last two have had their sections.
    if (family.vision == Vision::deepstack) rope.own.allow_only("mrope_interleaved", {true});  // Qwen3.5 ignores it
    const auto sections = rope.own.get<std::vector<int64_t>>(
        "mrope_section", {defaults.mrope_section.begin(), defaults.mrope_section.end()});
    if (sections.size() != 3) throw InputError("{} must have three numbers", rope.own.place("mrope_section"));
    for (int32_t j = 0; j < pairs; j++) config.axes[j] = j / 3 < sections[j % 3] ? j % 3 : 0;
    return config;
}

// The first half of the pairs follow the patch's row, and the second half, at the same frequencies, its column.
RopeConfig vision_rope(const JsonConfig& vision, int64_t head_size) {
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

}  // namespace titanite
