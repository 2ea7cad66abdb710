#include "model/config/presets.h"

#include <algorithm>
#include <cstdlib>

#include "core/extent.h"
#include "core/json.h"
#include "data/chat/markers.h"
#include "data/media/image_processor.h"
#include "data/tokenizer/byte_tokenizer.h"
#include "data/tokenizer/tokenizer.h"
#include "model/recommender/presets.h"

namespace titanite {
namespace {

struct DecoderSize {
    int64_t width, layers, heads, key_heads, head_size, mlp_width;
    int64_t vocabulary;  // 0: the tokenizer's
    double theta;
    bool tied;
};

struct VisionSize {
    int64_t width = 0, blocks, heads, mlp_width, patch, positions;
    std::vector<int> taps;
    int64_t min_pixels, max_pixels;
};

struct Preset {
    std::string name;
    std::string type;
    std::string architecture;
    DecoderSize decoder;
    VisionSize vision;
    Json extras;  // for the decoder's config
};

// Three layers in four are delta nets.
Json hybrid_layers(int64_t key_heads, int64_t value_heads, int64_t head_size, const Json& mrope_section) {
    return {{"full_attention_interval", 4},
            {"linear_num_key_heads", key_heads},
            {"linear_num_value_heads", value_heads},
            {"linear_key_head_dim", head_size},
            {"linear_value_head_dim", head_size},
            {"linear_conv_kernel_dim", 4},
            {"rope_parameters",
             {{"rope_type", "default"},
              {"partial_rotary_factor", 0.25},
              {"mrope_interleaved", true},
              {"mrope_section", mrope_section}}}};
}

// The one without an MLP has experts.
Preset qwen3_5_preset(const std::string& size, const DecoderSize& decoder, int64_t value_heads, VisionSize vision) {
    vision.taps.clear();
    Preset preset{"qwen3.5-" + size, "qwen3_5", "Qwen3_5ForConditionalGeneration",
                  decoder,           vision,    hybrid_layers(16, value_heads, 128, {11, 11, 10})};
    if (decoder.mlp_width > 0) return preset;
    preset.type = "qwen3_5_moe";
    preset.architecture = "Qwen3_5MoeForConditionalGeneration";
    preset.extras.update({{"num_experts", 256},
                          {"num_experts_per_tok", 8},
                          {"moe_intermediate_size", 512},
                          {"shared_expert_intermediate_size", 512}});
    return preset;
}

const std::vector<Preset>& presets() {
    const VisionSize small_vit{1024, 24, 16, 4096, 16, 2304, {5, 11, 17}, 65536, 16777216};
    const VisionSize large_vit{1152, 27, 16, 4304, 16, 2304, {8, 16, 24}, 65536, 16777216};
    const VisionSize smallest_vit{768, 12, 12, 3072, 16, 2304, {}, 65536, 16777216};
    const VisionSize tiny_vit{64, 2, 4, 256, 7, 16, {0}, 28 * 28, 224 * 224};
    const auto mrope = [](const Json& sections) {
        return Json{
            {"rope_scaling", {{"rope_type", "default"}, {"mrope_interleaved", true}, {"mrope_section", sections}}}};
    };
    const Json qwen = mrope({24, 20, 20});
    Json experts = qwen;
    experts.update({{"num_experts", 128},
                    {"num_experts_per_tok", 8},
                    {"moe_intermediate_size", 768},
                    {"norm_topk_prob", true},
                    {"decoder_sparse_step", 1},
                    {"mlp_only_layers", Json::array()}});
    const Json llama{{"rms_norm_eps", 1e-5},
                     {"max_position_embeddings", 131072},
                     {"rope_scaling",
                      {{"rope_type", "llama3"},
                       {"factor", 32.0},
                       {"low_freq_factor", 1.0},
                       {"high_freq_factor", 4.0},
                       {"original_max_position_embeddings", 8192}}}};
    const std::string dense = "Qwen3VLForConditionalGeneration";
    static const std::vector<Preset> all{
        {"qwen3-vl-2b", "qwen3_vl", dense, {2048, 28, 16, 8, 128, 6144, 151936, 5e6, true}, small_vit, qwen},
        {"qwen3-vl-4b", "qwen3_vl", dense, {2560, 36, 32, 8, 128, 9728, 151936, 5e6, true}, small_vit, qwen},
        {"qwen3-vl-8b", "qwen3_vl", dense, {4096, 36, 32, 8, 128, 12288, 151936, 5e6, false}, large_vit, qwen},
        {"qwen3-vl-30b-a3b",
         "qwen3_vl_moe",
         "Qwen3VLMoeForConditionalGeneration",
         {2048, 48, 32, 4, 128, 6144, 151936, 5e6, false},
         large_vit,
         experts},
        qwen3_5_preset("0.8b", {1024, 24, 8, 2, 256, 3584, 248320, 1e7, true}, 16, smallest_vit),
        qwen3_5_preset("2b", {2048, 24, 8, 2, 256, 6144, 248320, 1e7, true}, 16, small_vit),
        qwen3_5_preset("4b", {2560, 32, 16, 4, 256, 9216, 248320, 1e7, true}, 32, small_vit),
        qwen3_5_preset("9b", {4096, 32, 16, 4, 256, 12288, 248320, 1e7, false}, 32, large_vit),
        qwen3_5_preset("27b", {5120, 64, 24, 4, 256, 17408, 248320, 1e7, false}, 48, large_vit),
        qwen3_5_preset("35b-a3b", {2048, 40, 16, 2, 256, 0, 248320, 1e7, false}, 32, large_vit),
        {"qwen3-1.7b",
         "qwen3",
         "Qwen3ForCausalLM",
         {2048, 28, 16, 8, 128, 6144, 151936, 1e6, true},
         {},
         Json::object()},
        {"llama-3.2-1b", "llama", "LlamaForCausalLM", {2048, 16, 32, 8, 64, 8192, 128256, 5e5, true}, {}, llama},
        {"tiny-vl", "qwen3_vl", dense, {64, 2, 4, 2, 16, 192, 0, 1e4, false}, tiny_vit, mrope({4, 2, 2})},
        {"tiny-qwen3.5",
         "qwen3_5",
         "Qwen3_5ForConditionalGeneration",
         {64, 4, 4, 2, 32, 192, 0, 1e4, false},
         {64, 2, 4, 256, 7, 16, {}, 28 * 28, 224 * 224},
         hybrid_layers(4, 4, 16, {2, 1, 1})},
        {"tiny-text", "qwen3", "Qwen3ForCausalLM", {128, 4, 4, 2, 32, 384, 0, 1e4, true}, {}, Json::object()},
    };
    return all;
}

Json token_ids(const Tokenizer& tokenizer) {
    const auto or_null = [](std::optional<int32_t> id) { return id ? Json(*id) : Json(); };
    return {{"bos_token_id", or_null(tokenizer.bos())}, {"eos_token_id", or_null(tokenizer.eos())}};
}

Json decoder_config(const Preset& preset, const Tokenizer& tokenizer) {
    const DecoderSize& size = preset.decoder;
    Json config{{"vocab_size", size.vocabulary >= tokenizer.size() ? size.vocabulary : round_up(tokenizer.size(), 64)},
                {"hidden_size", size.width},
                {"num_hidden_layers", size.layers},
                {"num_attention_heads", size.heads},
                {"num_key_value_heads", size.key_heads},
                {"head_dim", size.head_size},
                {"intermediate_size", size.mlp_width},
                {"hidden_act", "silu"},
                {"rms_norm_eps", 1e-6},
                {"initializer_range", 0.02},
                {"max_position_embeddings", 262144},
                {"rope_theta", size.theta}};
    if (size.mlp_width == 0) config.erase("intermediate_size");
    config.update(preset.extras);
    config.update(token_ids(tokenizer));
    return config;
}

Json vision_config(const Preset& preset) {
    const VisionSize& size = preset.vision;
    return {{"hidden_size", size.width},
            {"depth", size.blocks},
            {"num_heads", size.heads},
            {"intermediate_size", size.mlp_width},
            {"hidden_act", "gelu_pytorch_tanh"},
            {"in_channels", 3},
            {"patch_size", size.patch},
            {"temporal_patch_size", 2},
            {"spatial_merge_size", 2},
            {"num_position_embeddings", size.positions},
            {"deepstack_visual_indexes", size.taps},
            {"out_hidden_size", preset.decoder.width},
            {"initializer_range", 0.02}};
}

Json vision_token_ids(const Tokenizer& tokenizer) {
    const auto id_of = [&](const char* token) {
        if (const auto id = tokenizer.find(token)) return *id;
        throw InputError(
            "a vision model needs the token {}, which this tokenizer lacks; use Qwen's, or leave out --tokenizer",
            token);
    };
    return {{"image_token_id", id_of(marker::image_pad)},
            {"video_token_id", id_of(marker::video_pad)},
            {"vision_start_token_id", id_of(marker::vision_start)},
            {"vision_end_token_id", id_of(marker::vision_end)}};
}

}  // namespace

std::vector<std::string> preset_names() {
    std::vector<std::string> names;
    for (const Preset& preset : presets()) names.push_back(preset.name);
    names.insert(names.end(), recommender_presets.begin(), recommender_presets.end());
    return names;
}

bool is_preset(const std::string& name) {
    const std::vector<std::string> names = preset_names();
    return std::find(names.begin(), names.end(), name) != names.end();
}

void write_preset(const std::string& name, const Tokenizer& tokenizer, const fs::path& folder) {
    EXPECT(is_preset(name));
    if (is_recommender_preset(name)) return write_json(folder / "config.json", recommender_preset(name));
    const Preset& preset =
        *std::find_if(presets().begin(), presets().end(), [&](const Preset& known) { return known.name == name; });
    Json config{{"architectures", Json::array({preset.architecture})},
                {"model_type", preset.type},
                {"dtype", name.starts_with("tiny") ? "float32" : "bfloat16"},
                {"tie_word_embeddings", preset.decoder.tied}};
    if (preset.vision.width == 0) {
        config.update(decoder_config(preset, tokenizer));
    } else {
        config["text_config"] = decoder_config(preset, tokenizer);
        config["text_config"]["tie_word_embeddings"] = preset.decoder.tied;  // where transformers 4 and vLLM look
        config["vision_config"] = vision_config(preset);
        config.update(vision_token_ids(tokenizer));
        ImageProcessor{preset.vision.patch, 2, 2, preset.vision.min_pixels, preset.vision.max_pixels}.save_limits(
            folder);
    }
    write_json(folder / "config.json", config);
    write_json(folder / "generation_config.json", token_ids(tokenizer));
}

PresetFolder::PresetFolder(const std::string& name) {
    std::string pattern = fs::temp_directory_path() / "titanite-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw RunError("cannot make the folder {}; set TMPDIR", pattern);
    path_.reset(new fs::path(pattern), [](const fs::path* folder) {
        std::error_code ignored;
        fs::remove_all(*folder, ignored);
        delete folder;
    });
    write_byte_tokenizer(path());
    write_preset(name, Tokenizer(path()), path());
}

}  // namespace titanite
