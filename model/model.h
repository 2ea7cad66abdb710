// A model is its blocks, wired together, and their parameters. The runner in parallel/ drives them. These are a
// transformer's; network.h says what another kind of model must supply.
//
//                                              embedding -------v
//     patches -> ViT block -> ViT block -> ... -> merger -> image input -> layer 0 -> layer 1 -> ... -> head
//                    |            '-> DeepStack merger 1 ---------------------|----------^
//                    '-> DeepStack merger 0 ----------------------------------^
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "data/media/image_processor.h"
#include "model/config/config.h"
#include "model/layers/experts.h"
#include "model/loss.h"
#include "model/network.h"

namespace titanite {

// All that decides which tensors a model has, and how it reads pixels.
struct ModelSpec {
    ModelConfig config;
    ExpertLayout expert_layout = ExpertLayout::fused;
    std::optional<ImageProcessor> images;
    DType dtype = DType::fp32;
    bool trained = true;
    Tuning tuning;
    double balance_weight = 0;  // of the routers' balancing loss
    LossSettings loss;
};

class Model {
public:
    // Allocates this rank's shard of the parameters, filled with zeros. model/io/weights.h gives them their values.
    Model(ModelSpec spec, Mesh& mesh);
    Model(const Model&) = delete;

    const ModelSpec& spec() const { return spec_; }
    const Loss& loss() const { return *loss_; }
    Mesh& mesh() const { return parameters_.mesh(); }
    Device& device() const { return mesh().device(); }
    Parameters& parameters() { return parameters_; }
    Network& network() { return *network_; }
    Runner& runner() { return runner_; }

private:
    ModelSpec spec_;
    std::unique_ptr<Loss> loss_ = make_loss(spec_.loss);
    Parameters parameters_;
    std::unique_ptr<Network> network_;
    Runner runner_;
};

}  // namespace titanite
