// The blocks of a recommender's dense tower, under TorchRec's names. Each of T samples is on its own in all of them.
#pragma once

#include "model/layers/linear.h"
#include "model/recommender/config.h"

namespace titanite {

// Linear layers with a ReLU after each.
class ReluMlp {
public:
    using Activations = std::vector<Tensor>;  // the input, and then each layer's output

    ReluMlp(const Scope& scope, int64_t inputs, std::span<const int64_t> outputs);

    Activations forward(const Pass& pass, const Tensor& x) const;
    Tensor backward(const Pass& pass, const Activations& x, Tensor dy, bool needs_dx) const;

private:
    std::vector<Linear> layers_;
};

// The samples' dense features. The bottom MLP must have a source, or its backward would get no weights.
class DenseInput final : public Block {
public:
    DenseInput() : Block("dense_features", {}) {}
    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& /*pass*/, const std::any& /*saved*/, Tensor /*dy*/) const override { return {}; }
};

// (T, dense_features) -> (T, D): one more vector like the tables'.
class BottomMlp final : public Block {
public:
    BottomMlp(const Scope::Site& site, const Block* features, const RecommenderConfig& config);
    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const override;

private:
    ReluMlp mlp_;
};

// Either interaction takes that vector and the pooled ones. DLRM's is their dot products: see kernels/interaction.h.
class DotProducts final : public Block {
public:
    DotProducts(Sources dense_and_pooled, const RecommenderConfig& config)
        : Block("inter_arch", dense_and_pooled), width_(config.interaction_width()) {}
    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const override;

private:
    int64_t width_;
};

// DCNv2's joins them into x0, and then multiplies x0 by itself again and again, through matrices of low rank:
//
//     v = x Vᵀ               dx = dv V + dy
//     u = v Wᵀ + b           dv = du W
//     y = x0 * u + x         du = dy * x0,  dx0 += dy * u
class CrossNetwork final : public Block {
public:
    CrossNetwork(const Scope::Site& site, Sources dense_and_pooled, const RecommenderConfig& config);
    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const override;

private:
    struct Layer {
        Linear down;  // V
        Linear up;    // W and b
    };

    std::vector<Layer> layers_;
    int64_t dense_width_;
};

// The top MLP, one logit, and its loss. It fills the micro-batch's scores, and has no output.
class TopMlp final : public Block {
public:
    TopMlp(const Scope::Site& site, const Block* interaction, const RecommenderConfig& config);
    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const override;

private:
    ReluMlp mlp_;
    const Param& weight_;
    const Param& bias_;
};

}  // namespace titanite
