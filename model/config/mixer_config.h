// From config.json to each decoder layer's token mixer: attention, with or without a window and RoPE, or a delta net.
#pragma once

#include <cstdint>
#include <vector>

namespace titanite {

class JsonConfig;
struct Family;

struct MixerConfig {
    bool delta_net = false;  // layer_types says linear_attention; the rest is for attention
    int64_t window = 0;      // sliding_window: a query sees so many keys, its own among them. 0: all
    bool rope = true;        // no_rope_layers
};

struct DeltaNetConfig {
    int64_t key_heads = 0;    // linear_num_key_heads: Hk. There are as many query heads
    int64_t value_heads = 0;  // linear_num_value_heads: Hv, a multiple of Hk
    int64_t key_size = 0;     // linear_key_head_dim: dk
    int64_t value_size = 0;   // linear_value_head_dim: dv
    int64_t taps = 0;         // linear_conv_kernel_dim

    int64_t key_width() const { return key_heads * key_size; }
    int64_t value_width() const { return value_heads * value_size; }
    int64_t channels() const { return 2 * key_width() + value_width(); }  // C: q, k and v

    // The heads of one of so many ranks.
    DeltaNetConfig shared_among(int64_t ranks) const {
        return {key_heads / ranks, value_heads / ranks, key_size, value_size, taps};
    }
};

std::vector<MixerConfig> read_mixers(const JsonConfig& text, const Family& family, int64_t layers);
DeltaNetConfig read_delta_net(const JsonConfig& text);

}  // namespace titanite
