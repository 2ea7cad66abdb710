#include "model/model.h"

#include "model/embedding.h"
#include "model/head.h"
#include "model/stages.h"
#include "model/transformer_layer.h"
#include "model/vision.h"

namespace titanite {
namespace {

using Blocks = std::vector<std::unique_ptr<Block>>;

template <class Kind, class... Args>
const Kind* add(Blocks& blocks, Args&&... args) {
    return static_cast<const Kind*>(blocks.emplace_back(std::make_unique<Kind>(std::forward<Args>(args)...)).get());
}

struct ImageFeatures {
    const Block* main = nullptr;
    std::vector<const Block*> deepstack;
};

ImageFeatures add_vision_tower(Blocks& blocks, Parameters& parameters, const ModelConfig& config) {
    const VisionConfig& vision = *config.vision;
    const Scope::Tower tower{parameters, vision.init_deviation, parameters.mesh().vision_tp()};
    ImageFeatures features;
    const Block* last = add<PatchEmbedding>(blocks, tower, vision);
    for (int64_t index = 0; index < vision.blocks; index++) {
        last = add<TransformerLayer>(blocks, tower, fmt::format("model.visual.blocks.{}", index), last, vision);
        const size_t tap = features.deepstack.size();
        if (tap == vision.deepstack_taps.size() || vision.deepstack_taps[tap] != index) continue;
        const std::string name = fmt::format("model.visual.deepstack_merger_list.{}", tap);
        features.deepstack.push_back(add<Merger>(blocks, tower, name, last, config, Merger::NormOver::token));
    }
    features.main = add<Merger>(blocks, tower, "model.visual.merger", last, config, Merger::NormOver::patch);
    return features;
}

// Every rank describes the whole model. The runner gives memory only to the blocks of its own stage.
Blocks make_blocks(Parameters& parameters, const ModelSpec& spec, std::vector<int>& chunks) {
    const ModelConfig& config = spec.config;
    const DecoderConfig& decoder = config.decoder;
    Blocks blocks;
    ImageFeatures features = config.vision ? add_vision_tower(blocks, parameters, config) : ImageFeatures();
    features.deepstack.resize(decoder.layers, nullptr);

    const Scope::Tower tower{parameters, decoder.init_deviation, parameters.mesh().tp()};
    const auto* embedding =
        add<Embedding>(blocks, tower, config.decoder_prefix() + ".embed_tokens", features.main, decoder);
    chunks.resize(blocks.size(), 0);
    const Pipeline& pipeline = parameters.mesh().layout().pipeline;
    const std::vector<int64_t> layers = layers_in_chunks(config, pipeline);
    for (int chunk = 0; chunk < pipeline.chunks(); chunk++) chunks.insert(chunks.end(), layers[chunk], chunk);
    chunks.push_back(pipeline.chunks() - 1);

    const Block* last = embedding;
    for (int64_t index = 0; index < decoder.layers; index++) {
        const std::string name = fmt::format("{}.layers.{}", config.decoder_prefix(), index);
        last = add<TransformerLayer>(blocks, tower, name, Block::Sources{last, features.deepstack[index]}, decoder,
                                     index, spec.expert_layout);
    }
    add<Head>(blocks, tower, last, config, decoder.tied ? &embedding->table() : nullptr);
    return blocks;
}

}  // namespace

Model::Model(ModelSpec spec, Mesh& mesh)
    : spec_(std::move(spec)),
      parameters_(mesh, spec_.dtype, spec_.trained),
      blocks_(make_blocks(parameters_, spec_, chunks_)),
      runner_(parameters_, blocks_, chunks_) {}

}  // namespace titanite
