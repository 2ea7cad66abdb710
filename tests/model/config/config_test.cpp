// Reading config.json, and refusing what is not implemented.
#include "model/config/config.h"

#include "tests/support/program.h"

namespace titanite::test {
namespace {

ModelConfig changed(const std::string& name, const std::string& changes) {
    const Scratch scratch;
    patch_json(scratch.copy(fixture(name) / "model/config.json", "config.json"), changes);
    return ModelConfig::load(scratch.path(), true);
}

}  // namespace

TEST_CASE("config: old and new spellings mean the same") {
    const ModelConfig old_llama = changed("llama", "{}");
    const ModelConfig new_llama =
        changed("llama", R"({"rope_theta": null, "rope_scaling": null, "torch_dtype": null, "dtype": "float32",
        "rope_parameters": {"rope_theta": 1000, "rope_type": "llama3", "factor": 8, "high_freq_factor": 4,
                            "low_freq_factor": 1, "original_max_position_embeddings": 128}})");
    CHECK(new_llama.decoder.rope.frequencies == old_llama.decoder.rope.frequencies);
    CHECK(new_llama.stored_dtype == old_llama.stored_dtype);
    CHECK(changed("llama", R"({"rope_scaling": {"rope_type": null, "type": "llama3"}})").decoder.rope.frequencies ==
          old_llama.decoder.rope.frequencies);
    CHECK(
        changed("vl-moe", R"({"text_config": {"num_experts": null, "num_local_experts": 6}})").decoder.experts->count ==
        6);
}

TEST_CASE("config: what transformers ignores or assumes") {
    CHECK_FALSE(changed("vl-moe", R"({"text_config": {"tie_word_embeddings": true}})").decoder.tied);
    CHECK(changed("vl-moe", R"({"text_config": {"norm_topk_prob": false}})").decoder.experts->normalize);
    CHECK(changed("vl-moe", R"({"text_config": {"head_dim": null}})").decoder.head_size == 4);
    CHECK(changed("qwen3", R"({"head_dim": null})").decoder.head_size == 128);
    CHECK(changed("qwen3", R"({"sliding_window": 4096, "use_sliding_window": false, "pad_token_id": -1})")
              .decoder.padding_id == 639);
}

TEST_CASE("config: which layers have a window, RoPE or a delta net") {
    const auto layers = [](const std::string& name, const std::string& changes) {
        std::string text;
        for (const MixerConfig& mixer : changed(name, changes).decoder.mixers)
            text += mixer.delta_net ? "D " : fmt::format("{}{} ", mixer.window, mixer.rope ? "" : "n");
        return text;
    };
    CHECK(layers("qwen2", R"({"layer_types": null, "num_hidden_layers": 3})") == "0 9 9 ");
    CHECK(layers("qwen2", R"({"layer_types": null, "use_sliding_window": false})") == "0 0 ");
    CHECK(layers("mistral", R"({"sliding_window": null})") == "4096 4096 ");  // a patch's null removes the key
    CHECK(layers("mistral", R"({"layer_types": ["sliding_attention", "full_attention"]})") == "70 0 ");
    CHECK(layers("smollm3", R"({"layer_types": null, "no_rope_layers": null, "num_hidden_layers": 5})") ==
          "0 0 0 0n 0 ");
    CHECK(layers("smollm3", R"({"layer_types": null, "use_sliding_window": true, "sliding_window": 7})") == "7n 0 ");
    CHECK(layers("qwen35-text", R"({"layer_types": null, "num_hidden_layers": 5})") == "D D D 0 D ");

    const Scratch scratch;
    Json config = read_json(fixture("mistral/model/config.json"));
    config["sliding_window"] = nullptr;
    write_json(scratch / "config.json", config);
    CHECK(ModelConfig::load(scratch.path(), true).decoder.mixers[0].window == 0);
    CHECK(changed("smollm3", R"({"tie_word_embeddings": null})").decoder.tied);
}

TEST_CASE("config: M-RoPE interleaves its sections, and ends with time") {
    const std::vector<int32_t> axes =
        changed("vl-dense", R"({"text_config": {"head_dim": 128, "rope_scaling": {"mrope_section": [24, 20, 20]}}})")
            .decoder.rope.axes;
    CHECK(std::vector(axes.begin(), axes.begin() + 4) == std::vector{0, 1, 2, 0});
    CHECK(std::vector(axes.begin() + 57, axes.end()) == std::vector{0, 1, 2, 0, 0, 0, 0});
}

TEST_CASE("config: whatever would change the arithmetic, or makes no sense, is refused by its key") {
    const std::vector<std::array<std::string, 3>> faults{
        {"qwen3", R"({"model_type": "gpt2"})", "unknown architecture"},
        {"qwen3", R"({"attention_bias": true})", "attention_bias"},
        {"qwen3", R"({"attention_dropout": 0.1})", "attention_dropout"},
        {"qwen3", R"({"hidden_act": "gelu"})", "hidden_act"},
        {"qwen3", R"({"use_sliding_window": true})", "use_sliding_window"},
        {"qwen3", R"({"layer_types": ["full_attention", "sliding_attention"]})", "layer_types"},
        {"qwen3", R"({"rope_scaling": {"rope_type": "yarn", "factor": 4}})", "rope_scaling.rope_type is \"yarn\""},
        {"qwen3", R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
        {"qwen3", R"({"quantization_config": {"quant_method": "fp8"}})", "quantization_config"},
        {"qwen3", R"({"num_key_value_heads": 3})", "does not divide"},
        {"qwen3", R"({"head_dim": 15})", "head_dim"},
        {"qwen3", R"({"hidden_size": 0})", "hidden_size"},
        {"qwen3", R"({"hidden_size": "64"})", "hidden_size must be a whole number"},
        {"qwen3", R"({"vocab_size": null})", "vocab_size is missing"},
        {"qwen3-moe", R"({"output_router_logits": true})", "balancing loss"},
        {"qwen2", R"({"use_sliding_window": false})", "layer_types is \"sliding_attention\""},
        {"qwen2", R"({"layer_types": ["full_attention"]})", "num_hidden_layers is 2"},
        {"qwen2", R"({"layer_types": ["linear_attention", "full_attention"]})", "linear_attention"},
        {"smollm3", R"({"no_rope_layers": [1]})", "no_rope_layers"},
        {"qwen35-text", R"({"model_type": "qwen3_next"})", "unknown architecture"},
        {"qwen35-text", R"({"linear_num_key_heads": 4})", "does not divide linear_num_value_heads"},
        {"qwen35-text", R"({"rope_parameters": {"partial_rotary_factor": 0.1}})", "partial_rotary_factor"},
        {"qwen35-text", R"({"rope_parameters": {"rope_type": "yarn"}})", "yarn"},
        {"llama", R"({"mlp_bias": true})", "mlp_bias"},
        {"vl-moe", R"({"text_config": {"num_experts_per_tok": 9}})", "text_config.num_experts_per_tok"},
        {"vl-moe", R"({"vision_config": {"deepstack_visual_indexes": [0, 4]}})", "deepstack_visual_indexes"},
        {"vl-moe", R"({"vision_config": {"out_hidden_size": 48}})", "out_hidden_size"},
        {"vl-moe", R"({"vision_config": {"hidden_act": "relu"}})", "vision_config.hidden_act"},
    };
    for (const auto& fault : faults)
        check_mentions(input_error([&] { changed(fault[0], fault[1]); }), {"config.json: ", fault[2]});
}

}  // namespace titanite::test
