#include "model/recommender/dense_tower.h"

#include <cmath>

#include "kernels/binary_cross_entropy.h"
#include "kernels/interaction.h"
#include "kernels/relu.h"
#include "model/recommender/inputs.h"

namespace titanite {
namespace {

// As nn.Linear starts its weight and its bias.
const Param& usual_start(const Scope& scope, TensorSlice tensor, int64_t inputs) {
    return scope.uniform({std::move(tensor)}, static_cast<float>(1 / std::sqrt(inputs)));
}

struct CrossSaved {
    Tensor x;
    Tensor v;
    Tensor u;
};

struct TopSaved {
    ReluMlp::Activations activations;
    Tensor dlogits;
};

int64_t last_hidden_width(const RecommenderConfig& config) { return config.over_layers.end()[-2]; }

}  // namespace

ReluMlp::ReluMlp(const Scope& scope, int64_t inputs, std::span<const int64_t> outputs) {
    for (const int64_t out : outputs) {
        const Scope layer = scope / fmt::format("_mlp.{}._linear", layers_.size());
        const Param& weight = usual_start(layer, layer.weight({out, inputs}), inputs);
        layers_.emplace_back(weight, &usual_start(layer, layer.bias(out), inputs));
        inputs = out;
    }
}

ReluMlp::Activations ReluMlp::forward(const Pass& pass, const Tensor& x) const {
    Activations all{x};
    for (const Linear& layer : layers_) {
        const Tensor y = layer.forward(pass, all.back());
        pass.run(ReluForward{y, y});
        all.push_back(y);
    }
    return all;
}

Tensor ReluMlp::backward(const Pass& pass, const Activations& x, Tensor dy, bool needs_dx) const {
    for (size_t i = layers_.size(); i-- > 0;) {
        const Tensor dbefore = pass.device.empty_like(dy);
        pass.run(ReluBackward{dbefore, std::exchange(dy, {}), x[i + 1]});
        if (i > 0 || needs_dx) {
            dy = layers_[i].backward(pass, x[i], dbefore);
        } else {
            layers_[i].add_gradients(pass, x[i], dbefore);
        }
    }
    return dy;
}

Tensor DenseInput::forward(const Pass& pass, std::any& /*saved*/, const Inputs& /*inputs*/) const {
    return inputs_of(pass.batch).dense;
}

BottomMlp::BottomMlp(const Scope::Site& site, const Block* features, const RecommenderConfig& config)
    : Block("dense_arch", {features}), mlp_(Scope(site, *this) / "model", config.dense_features, config.dense_layers) {}

Tensor BottomMlp::forward(const Pass& pass, std::any& saved, const Inputs& inputs) const {
    return saved.emplace<ReluMlp::Activations>(mlp_.forward(pass, inputs[0])).back();
}

Block::Inputs BottomMlp::backward(const Pass& pass, const std::any& saved, Tensor dy) const {
    mlp_.backward(pass, std::any_cast<const ReluMlp::Activations&>(saved), std::move(dy), /*needs_dx=*/false);
    return {};
}

Tensor DotProducts::forward(const Pass& pass, std::any& saved, const Inputs& inputs) const {
    Tensor y = pass.empty(inputs[0].rows(), width_);
    pass.run(DotInteraction{y, inputs[0], inputs[1]});
    saved = inputs;
    return y;
}

Block::Inputs DotProducts::backward(const Pass& pass, const std::any& saved, Tensor dy) const {
    const auto& [dense, pooled] = std::any_cast<const Inputs&>(saved);
    Inputs dx{pass.device.empty_like(dense), pass.device.empty_like(pooled)};
    pass.run(DotInteractionBackward{dx[0], dx[1], dy, dense, pooled});
    return dx;
}

CrossNetwork::CrossNetwork(const Scope::Site& site, Sources dense_and_pooled, const RecommenderConfig& config)
    : Block("inter_arch", dense_and_pooled), dense_width_(config.width) {
    const Scope scope(site, *this);
    const int64_t width = config.interaction_width();
    const int64_t rank = config.cross_rank;
    const Init xavier{.deviation = static_cast<float>(std::sqrt(2 / static_cast<double>(width + rank)))};
    for (int64_t layer = 0; layer < config.cross_layers; layer++) {
        const auto tensor = [&](const char* list, std::vector<int64_t> shape) {
            return TensorSlice(fmt::format("{}.crossnet.{}.{}", name(), list, layer), std::move(shape));
        };
        const Param& down = scope.add({tensor("V_kernels", {rank, width})}, xavier);
        const Param& up = scope.add({tensor("W_kernels", {width, rank})}, xavier);
        layers_.push_back({Linear(down), Linear(up, &scope.zeros({tensor("bias", {width})}))});
    }
}

Tensor CrossNetwork::forward(const Pass& pass, std::any& saved, const Inputs& inputs) const {
    const auto& [dense, pooled] = inputs;
    const Tensor x0 = pass.empty(dense.rows(), dense.columns() + pooled.columns());  // (T, (F + 1) D)
    pass.run(Copy{x0.slice_columns(0, dense.columns()), dense});
    pass.run(Copy{x0.slice_columns(dense.columns(), pooled.columns()), pooled});
    auto& kept = saved.emplace<std::vector<CrossSaved>>();
    Tensor x = x0;
    for (const Layer& layer : layers_) {
        const Tensor v = layer.down.forward(pass, x);  // (T, rank)
        const Tensor u = layer.up.forward(pass, v);
        const Tensor y = pass.device.empty_like(x);
        pass.run(CrossForward{y, x0, u, x});
        if (pass.training) kept.push_back({x, v, u});
        x = y;
    }
    return x;
}

Block::Inputs CrossNetwork::backward(const Pass& pass, const std::any& saved, Tensor dy) const {
    const auto& kept = std::any_cast<const std::vector<CrossSaved>&>(saved);
    const Tensor& x0 = kept[0].x;
    const Tensor dx0 = pass.device.zeros(x0.dtype(), x0.rows(), x0.columns());
    const Tensor dx = pass.device.empty_like(x0);
    pass.run(Copy{dx, std::exchange(dy, {})});
    for (size_t i = layers_.size(); i-- > 0;) {
        const auto& [x, v, u] = kept[i];
        const Tensor du = pass.device.empty_like(u);
        pass.run(CrossBackward{du, dx0, dx, x0, u});
        const Tensor dv = layers_[i].up.backward(pass, v, du);
        layers_[i].down.input_gradient(pass, dx, dv, /*add=*/true);
        layers_[i].down.add_gradients(pass, x, dv);
    }
    // The first layer's x is x0 too.
    const auto sum_of_columns = [&](int64_t first, int64_t count) {
        Tensor sum = pass.empty(x0.rows(), count);
        pass.run(Add{sum, dx0.slice_columns(first, count), dx.slice_columns(first, count)});
        return sum;
    };
    return {sum_of_columns(0, dense_width_), sum_of_columns(dense_width_, x0.columns() - dense_width_)};
}

TopMlp::TopMlp(const Scope::Site& site, const Block* interaction, const RecommenderConfig& config)
    : Block("over_arch", {interaction}),
      mlp_(Scope(site, *this) / "model.0", config.interaction_width(),
           std::span(config.over_layers).first(config.over_layers.size() - 1)),
      weight_(usual_start(Scope(site, *this), {name() + ".model.1.weight", {1, last_hidden_width(config)}},
                          last_hidden_width(config))),
      bias_(usual_start(Scope(site, *this), {name() + ".model.1.bias", {1}}, last_hidden_width(config))) {}

Tensor TopMlp::forward(const Pass& pass, std::any& saved, const Inputs& inputs) const {
    const int64_t samples = inputs[0].rows();
    const ReluMlp::Activations activations = mlp_.forward(pass, inputs[0]);
    const Tensor logits = pass.device.empty(DType::fp32, samples);
    pass.run(Matmul{logits, activations.back(), weight_.weight(), MatmulForm::a_bt});
    const Tensor dlogits = pass.training ? pass.empty(samples, 1) : Tensor();
    pass.run(BinaryCrossEntropy{pass.batch.scores, dlogits, logits, bias_.weight(), inputs_of(pass.batch).labels,
                                pass.batch.gradient_scale});
    saved = TopSaved{activations, dlogits};
    return {};
}

Block::Inputs TopMlp::backward(const Pass& pass, const std::any& saved, Tensor /*dy*/) const {
    const auto& [activations, dlogits] = std::any_cast<const TopSaved&>(saved);
    const Tensor dhidden = Linear(weight_, &bias_).backward(pass, activations.back(), dlogits);
    return {mlp_.backward(pass, activations, dhidden, /*needs_dx=*/true)};
}

}  // namespace titanite
