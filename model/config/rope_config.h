// From config.json to the frequencies of the rotary position embedding (RoPE), which kernels/rope.h applies.
#pragma once

#include <cstdint>
#include <vector>

namespace titanite {

class JsonConfig;
struct Family;

// For each pair of a head's columns that turns. With partial RoPE, the columns after those stay as they are.
struct RopeConfig {
    std::vector<float> frequencies;  // how fast it turns: transformers' inv_freq
    std::vector<int32_t> axes;       // which of the token's positions it follows
};

// Plain RoPE, or with Llama 3's scaling. A vision model's decoder has M-RoPE, whose positions are time, row and column.
RopeConfig decoder_rope(const JsonConfig& text, int64_t head_size, const Family& family);

// The ViT's 2-D RoPE, whose positions are a patch's row and column.
RopeConfig vision_rope(const JsonConfig& vision, int64_t head_size);

}  // namespace titanite
