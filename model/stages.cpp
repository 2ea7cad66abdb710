#include "model/stages.h"

#include <algorithm>
#include <numeric>

namespace titanite {
namespace {

// The cut comes before any data is read, so it assumes a typical sample.
constexpr double image_share = 0.25;  // of its tokens
constexpr double label_share = 0.5;
constexpr int64_t keys_seen = 1024;

// These are multiply-adds for each token.
int64_t mixer_cost(const DecoderConfig& config, const MixerConfig& mixer) {
    if (mixer.delta_net) {
        const DeltaNetConfig& heads = *config.delta_net;
        return (heads.channels() + 2 * heads.value_width()) * config.width + 5 * heads.key_size * heads.value_width();
    }
    const int64_t heads = (config.gated_attention ? 3 : 2) * config.heads + 2 * config.key_heads;
    return config.head_size * (heads * config.width + 2 * config.heads * keys_seen);
}

// Of the average layer.
double layer_cost(const DecoderConfig& config) {
    int64_t mixers = 0;
    for (const MixerConfig& mixer : config.mixers) mixers += mixer_cost(config, mixer);
    const auto& experts = config.experts;
    const int64_t inner = experts ? experts->per_token * experts->width + experts->shared_width : config.mlp_width;
    return static_cast<double>(mixers) / static_cast<double>(config.layers) +
           static_cast<double>(3 * config.width * inner);
}

double vision_cost(const VisionConfig& config) {
    return image_share * static_cast<double>(config.merge * config.merge) * patch_cost(config, keys_seen);
}

}  // namespace

double patch_cost(const VisionConfig& config, int64_t patches) {
    return static_cast<double>(config.blocks * config.width * (4 * config.width + 2 * config.mlp_width + 2 * patches));
}

// Each layer in turn goes to the stage with the least work, and there to the chunk with the least.
std::vector<int64_t> layers_in_chunks(const ModelConfig& config, const Layout& layout) {
    const Pipeline& pipeline = layout.pipeline;
    const DecoderConfig& decoder = config.decoder;
    std::vector<int64_t> layers(pipeline.chunks());
    std::vector<double> chunk_cost(pipeline.chunks());
    std::vector<double> stage_cost(pipeline.stages);
    const auto add = [&](int chunk, double cost) {
        chunk_cost[chunk] += cost;
        stage_cost[pipeline.stage_of(chunk)] += cost;
    };
    if (config.vision && !layout.works_ahead(Tower::vision)) add(0, vision_cost(*config.vision));
    add(pipeline.chunks() - 1, label_share * static_cast<double>(decoder.vocabulary * decoder.width));

    std::vector<int> chunks(pipeline.chunks());
    std::iota(chunks.begin(), chunks.end(), 0);
    const auto need = [&](int chunk) {
        return std::tuple(chunk_cost[chunk] > 0, stage_cost[pipeline.stage_of(chunk)], chunk_cost[chunk]);
    };
    for (int64_t layer = 0; layer < decoder.layers; layer++) {
        const int chunk =
            *std::min_element(chunks.begin(), chunks.end(), [&](int a, int b) { return need(a) < need(b); });
        layers[chunk]++;
        add(chunk, layer_cost(decoder));
    }
    return layers;
}

}  // namespace titanite
