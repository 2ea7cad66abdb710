#include "commands/bench/kernel_cases.h"

#include <algorithm>

#include "model/config/presets.h"
#include "model/io/folder.h"

namespace titanite {
namespace {

using bench::cut;

class ModelCases {
public:
    ModelCases(const KernelWorkload& workload, const bench::Implementations& attention)
        : workload_(workload), tokens_(workload.tokens), attention_(attention) {}

    void decoder(const DecoderConfig& config) {
        const float offset = config.zero_centred_norms ? 1 : 0;
        part("embedding").embedding(tokens_, std::min(config.vocabulary, workload_.most_outputs), config.width);
        part("decoder").rope_table(tokens_, 2 * std::ssize(config.rope.frequencies), 3);
        cases.norm(tokens_, config.width, false, false, offset);
        cases.norm(tokens_, config.width, false, true, offset);
        cases.add(tokens_, config.width, true);
        if (!std::ranges::all_of(config.mixers, &MixerConfig::delta_net)) decoder_attention(config, offset);
        if (config.delta_net) delta_net(*config.delta_net, config.width);
        part("nf4").dequantize(outputs(config.width), inputs(config.width));
        part("lora").low_rank(tokens_, 16, outputs(config.width));

        if (config.experts) experts(*config.experts, config.width);
        if (!config.experts || std::ranges::count(config.experts->in_layer, false) > 0)
            mlp(config.width, config.mlp_width);
        if (config.experts && config.experts->shared_width > 0) {
            mlp(config.width, config.experts->shared_width);
            linear("shared gate", tokens_, config.width, 1);
            cases.gate(tokens_, config.width, true);
        }
    }

    void head(const DecoderConfig& config) {
        const int64_t rows = std::min(tokens_, workload_.most_labels);
        linear("head", rows, config.width, config.vocabulary);
        cases.cross_entropy(rows, config.vocabulary, true);
        cases.dpo_weights({rows / 2, rows - rows / 2});
        cases.copy(rows, config.width);
        // What tensor parallelism adds, on two ranks.
        part("tp").split_cross_entropy(rows, {config.vocabulary / 2, config.vocabulary - config.vocabulary / 2}, 1,
                                       true);
        cases.sum_parts(2, divide_up(tokens_, 2), config.width);
        part("head");
        cases.zero(tokens_ * config.width);
        cases.add_to_rows(rows, tokens_, config.width);
    }

    void optimizer(int64_t width) {
        const int64_t count = 4 * tokens_ * width;
        part("optimizer").optimizer(count);
        cases.copy(count, 1, true);
        if (!workload_.muon_too) return;
        const int64_t rows = std::min(tokens_, width);
        part("muon").newton_schulz(4, rows, inputs(width));
        cases.grouped_linear({rows, rows}, inputs(width), rows);
    }

    void vision(const VisionConfig& config, int64_t decoder_width) {
        const bench::Heads heads{config.heads, config.heads, config.width / config.heads};
        const int64_t image_patches = divide_up(workload_.longest, 2);
        std::vector<std::pair<int, int>> grids;
        for (const bench::Length& image : cut(tokens_, image_patches)) {
            auto rows = static_cast<int>(std::sqrt(image.queries));
            while (image.queries % rows != 0) rows--;
            grids.emplace_back(rows, image.queries / rows);
        }
        part("patches").normalize_pixels(tokens_, config.patch_values());
        linear("patches", tokens_, config.patch_values(), config.width, true);
        cases.positions(grids, config.table_side, config.width);

        part("vit").norm(tokens_, config.width, true, true);
        linear("vit qkv", tokens_, config.width, 3 * config.width, true);
        part("vit").rope(tokens_, heads, false);
        attention(cut(tokens_, image_patches), heads, false);
        linear("vit out", tokens_, config.width, config.width, true);
        linear("vit fc1", tokens_, config.width, config.mlp_width, true);
        cases.add_row_sum(tokens_, config.mlp_width);
        part("vit").gelu(tokens_, config.mlp_width, config.exact_gelu ? Gelu::erf : Gelu::tanh, false);
        linear("vit fc2", tokens_, config.mlp_width, config.width, true);

        const int64_t merged = divide_up(tokens_, config.merge * config.merge);
        const int64_t width = config.merge * config.merge * config.width;
        part("merger").norm(merged, width, true, false);
        cases.gelu(merged, width, Gelu::erf, false);
        linear("merger fc1", merged, width, width, true);
        linear("merger fc2", merged, width, decoder_width, true);
    }

    // Its `tokens` are samples. A case's numbers must stay below 2^24.
    void recommender(const RecommenderConfig& config) {
        const int64_t tables = std::ssize(config.tables);
        const int64_t mean = std::clamp<int64_t>(std::llround(config.ids_in_sample()) / tables, 1, 100);
        const int64_t rows = std::ranges::max(config.tables, {}, &TableConfig::rows).rows;
        part("tables").bags(std::min(tokens_ * inputs(tables), (1 << 23) / mean), mean,
                            outputs(std::min<int64_t>(rows, 1 << 20)), config.width);
        cases.copy(tokens_, config.pooled_width());
        cases.sum_parts(2, tokens_, config.width);
        const auto mlp = [&](const char* name, int64_t in, std::span<const int64_t> layers) {
            for (const int64_t out : layers) linear(name, tokens_, std::exchange(in, out), out, true);
            cases.relu(tokens_, layers[0]);
            cases.add_row_sum(tokens_, layers[0]);
        };
        mlp("bottom mlp", config.dense_features, config.dense_layers);
        const int64_t width = config.interaction_width();
        if (config.interaction == Interaction::dot) {
            part("interaction").dot_interaction(tokens_, tables, config.width);
        } else {
            linear("cross down", tokens_, width, config.cross_rank);
            linear("cross up", tokens_, config.cross_rank, width, true);
            part("interaction").cross(tokens_, width);
            cases.add(tokens_, width, false);
        }
        const std::span hidden = std::span(config.over_layers).first(config.over_layers.size() - 1);
        mlp("top mlp", width, hidden);
        part("logit").linear(tokens_, inputs(hidden.back()), 1, false, true);
        cases.binary_cross_entropy(tokens_, true);
        cases.zero(tokens_ * config.width);
        optimizer(config.width);
    }

    bench::Cases cases;

private:
    bench::Cases& part(const char* name) {
        cases.treatment.part = name;
        return cases;
    }

    int64_t inputs(int64_t count) const { return std::min(count, workload_.most_inputs); }
    int64_t outputs(int64_t count) const { return std::min(count, workload_.most_outputs); }

    void linear(const char* name, int64_t rows, int64_t in, int64_t out, bool bias = false) {
        part(name).linear(rows, inputs(in), outputs(out), bias);
        if (workload_.fp8_too && std::string_view(name).starts_with("decoder"))
            cases.fp8_linear(rows, inputs(in), outputs(out), bias);
    }

    void attention(const std::vector<bench::Length>& lengths, bench::Heads heads, bool causal) {
        for (const auto& implementation : attention_) {
            cases.treatment.attention = implementation;
            cases.attention(lengths, heads, causal);
            if (workload_.far_scores_too && implementation == AttentionKernels::cudnn)
                cases.attention({{64}, {9}}, heads, causal, -150);
        }
        cases.treatment.attention.reset();
    }

    void decoder_attention(const DecoderConfig& config, float norm_offset) {
        const bench::Heads heads{config.heads, config.key_heads, config.head_size};
        const int64_t q_width = heads.query * heads.size, gate_width = config.gated_attention ? q_width : 0;
        linear("decoder qkv", tokens_, config.width, gate_width + q_width + 2 * heads.key * heads.size,
               config.qkv_bias);
        if (config.qkv_bias) cases.add_row_sum(tokens_, q_width + 2 * heads.key * heads.size);
        part("decoder").rope(tokens_, heads, config.qk_norm, heads.size - 2 * std::ssize(config.rope.frequencies),
                             norm_offset);
        attention(cut(tokens_, workload_.longest), heads, true);
        if (workload_.uneven_too) {
            std::vector<bench::Length> uneven = cut(tokens_ / 2, divide_up(workload_.longest, 16));
            uneven.push_back({tokens_ - tokens_ / 2});
            attention(uneven, heads, true);
        }
        if (const int64_t window = std::ranges::max(config.mixers, {}, &MixerConfig::window).window; window > 0)
            cases.attention({{tokens_}}, heads, true, 0, std::min(window, divide_up(tokens_, 2)));
        if (gate_width > 0) cases.gate(tokens_, gate_width, false);
        linear("decoder out", tokens_, q_width, config.width);
    }

    void delta_net(const DeltaNetConfig& config, int64_t width) {
        const std::vector<int64_t> lengths = bench::cut_lengths(tokens_, workload_.longest);
        const bench::DeltaHeads heads{config.key_heads, config.value_heads, config.key_size, config.value_size};
        linear("decoder delta in", tokens_, width, config.value_width() + config.channels());
        linear("delta gates in", tokens_, width, 2 * heads.value);
        part("delta net").conv(lengths, config.channels(), config.taps);
        cases.head_norm(tokens_, 2 * heads.key, heads.key_size, false);
        cases.delta_gates(tokens_, heads.value);
        cases.delta_rule(lengths, heads);
        if (workload_.uneven_too && lengths.size() > 1) cases.delta_rule({tokens_}, heads);
        cases.head_norm(tokens_, heads.value, heads.value_size, true);
        linear("decoder delta out", tokens_, config.value_width(), width);
    }

    void mlp(int64_t width, int64_t inner) {
        linear("decoder gate_up", tokens_, width, 2 * inner);
        part("decoder").swiglu(tokens_, inner);
        if (workload_.fp8_too) cases.fp8_swiglu(tokens_, inner);
        linear("decoder down", tokens_, inner, width);
    }

    void experts(const ExpertsConfig& config, int64_t width) {
        const int64_t k = config.per_token;
        std::vector<int64_t> counts(std::min(config.count, workload_.most_experts));  // of a router that is even-handed
        const Random random(0, "routing");
        for (int64_t choice = 0; choice < tokens_ * k; choice++) counts[random.bits(choice) % counts.size()]++;

        part("router").linear(tokens_, inputs(width), config.count, false, true);
        cases.router(tokens_, config.count, k, config.normalize);
        cases.sort_by_expert(tokens_, config.count, k);
        cases.balance({tokens_ - tokens_ / 2, tokens_ / 2}, config.count, k);
        cases.add_row_sum(2, config.count);
        part("experts gate_up").grouped_linear(counts, inputs(width), outputs(2 * config.width));
        cases.expert_gate_up(counts, k, inputs(width), outputs(2 * config.width) / 2);
        part("experts").expert_swiglu(tokens_, k, config.width);
        part("experts down").grouped_linear(counts, inputs(config.width), outputs(width));
        part("experts lora").grouped_low_rank(counts, 16, inputs(width));
        part("experts").dispatch(tokens_, k, width);
    }

    KernelWorkload workload_;
    int64_t tokens_;
    const bench::Implementations& attention_;
};

}  // namespace

std::vector<bench::Case> cases_of_model(const ModelConfig& config, const KernelWorkload& workload,
                                        const bench::Implementations& attention) {
    ModelCases model(workload, attention);
    if (config.recommender) {
        model.recommender(*config.recommender);
        return std::move(model.cases.list);
    }
    model.decoder(config.decoder);
    model.head(config.decoder);
    model.optimizer(config.decoder.width);
    if (config.vision) model.vision(*config.vision, config.decoder.width);
    return std::move(model.cases.list);
}

ModelConfig shapes_of(const std::string& model) {
    if (!is_preset(model)) return ModelConfig::load(find_model_folder(model), false);
    ModelConfig config = ModelConfig::load(PresetFolder(model).path(), false);
    // The tiny presets get experts beside their MLP, so that a toy run covers every kernel.
    if (model.starts_with("tiny")) config.decoder.experts = {8, 2, 32, true, {true, false}};
    return config;
}

}  // namespace titanite
