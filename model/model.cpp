#include "model/model.h"

#include "model/layers/embedding.h"
#include "model/layers/head.h"
#include "model/layers/transformer_layer.h"
#include "model/layers/vision.h"
#include "model/stages.h"

namespace titanite {
namespace {

// Blocks are added to the tower and the chunk that were last set.
struct Builder {
    template <class Kind, class... Args>
    const Kind* add(Args&&... args) {
        blocks.push_back({std::make_unique<Kind>(std::forward<Args>(args)...), tower, chunk});
        return static_cast<const Kind*>(blocks.back().block.get());
    }

    Scope::Site site(Group& tp, float deviation) const { return {parameters, tuning, tower, tp, deviation}; }

    Parameters& parameters;
    const Tuning& tuning;
    Tower tower = Tower::decoder;
    int chunk = 0;
    std::vector<PlacedBlock> blocks;
};

struct ImageFeatures {
    const Block* main = nullptr;
    std::vector<const Block*> deepstack;
};

ImageFeatures add_vision_tower(Builder& model, const ModelConfig& config) {
    const VisionConfig& vision = *config.vision;
    model.tower = Tower::vision;
    const Scope::Site site = model.site(model.parameters.mesh().vision_tp(), vision.init_deviation);
    ImageFeatures features;
    const Block* last = model.add<PatchEmbedding>(site, vision);
    for (int64_t index = 0; index < vision.blocks; index++) {
        last = model.add<TransformerLayer>(site, fmt::format("model.visual.blocks.{}", index), last, vision);
        const size_t tap = features.deepstack.size();
        if (tap == vision.deepstack_taps.size() || vision.deepstack_taps[tap] != index) continue;
        const std::string name = fmt::format("model.visual.deepstack_merger_list.{}", tap);
        features.deepstack.push_back(model.add<Merger>(site, name, last, config, Merger::NormOver::token));
    }
    features.main = model.add<Merger>(site, "model.visual.merger", last, config, Merger::NormOver::patch);
    return features;
}

// Returns the block and its table. Unless it is placed, it is simply the decoder's first block.
std::pair<const Block*, const Param*> add_embedding(Builder& model, const ModelConfig& config) {
    Mesh& mesh = model.parameters.mesh();
    model.tower = mesh.layout().placement_of(Tower::embedding);
    const Scope::Site site = model.site(mesh.table(), config.decoder.init_deviation);
    const std::string name = config.decoder_prefix() + ".embed_tokens";
    const auto with_table = [](const auto* block) { return std::pair(block, &block->table()); };
    if (model.tower == Tower::decoder) return with_table(model.add<Embedding>(site, name, config.decoder));
    return with_table(model.add<ShardedEmbedding>(site, name, config.decoder));
}

std::vector<PlacedBlock> make_blocks(Parameters& parameters, const ModelSpec& spec) {
    const ModelConfig& config = spec.config;
    const DecoderConfig& decoder = config.decoder;
    Builder model{parameters, spec.tuning};
    ImageFeatures features = config.vision ? add_vision_tower(model, config) : ImageFeatures();
    features.deepstack.resize(decoder.layers, nullptr);
    auto [last, table] = add_embedding(model, config);

    model.tower = Tower::decoder;
    const Scope::Site site = model.site(parameters.mesh().tp(), decoder.init_deviation);
    if (config.vision) last = model.add<ImageInput>(last, features.main, decoder.width);
    const std::vector<int64_t> layers = layers_in_chunks(config, parameters.mesh().layout());
    int64_t index = 0;
    for (int chunk = 0; chunk < std::ssize(layers); chunk++) {  // without a pipeline there is one
        model.chunk = chunk;
        for (const int64_t end = index + layers[chunk]; index < end; index++) {
            const std::string name = fmt::format("{}.layers.{}", config.decoder_prefix(), index);
            const Block::Sources sources{last, features.deepstack[index]};
            last = model.add<TransformerLayer>(site, name, sources, decoder, index, spec.expert_layout);
        }
    }
    model.add<Head>(site, last, config, decoder.tied ? table : nullptr);
    return std::move(model.blocks);
}

struct Transformer final : Network {
    MicroBatch upload(const Model& model, const BatchPlan& plan, int index,
                      const PackedSamples& samples) const override {
        return upload_micro_batch(model, plan, index, samples);
    }
};

}  // namespace

std::unique_ptr<Network> make_transformer(Parameters& parameters, const ModelSpec& spec) {
    auto network = std::make_unique<Transformer>();
    network->blocks = make_blocks(parameters, spec);
    return network;
}

Model::Model(ModelSpec spec, Mesh& mesh)
    : spec_(std::move(spec)),
      parameters_(mesh, spec_.dtype, spec_.trained),
      network_(make_network(parameters_, spec_)),
      runner_(parameters_, network_->blocks) {}

}  // namespace titanite
