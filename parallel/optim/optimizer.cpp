#include "parallel/optim/optimizer.h"

#include <cmath>

#include "kernels/adamw.h"

namespace titanite {

Optimizer::Optimizer(Parameters& parameters, const AdamSettings& settings)
    : parameters_(parameters), settings_(settings) {
    for (ParamBuffer& buffer : parameters.buffers()) {
        if (buffer.kind().trained) states_.push_back({buffer, {first_moment, second_moment}});
    }
}

// A sum for each of the model's buffers, then one for the losses. Each element of the gradient counts once, however
// many ranks have a copy of its shard.
Tensor Optimizer::sum_squares(const Tensor& losses) {
    Device& device = parameters_.mesh().device();
    Tensor mine = device.zeros(DType::fp32, std::ssize(parameters_.buffer_names()) + 1);
    device.run(SumSquares{mine.slice_rows(mine.rows() - 1, 1), losses.reshape(losses.size(), 1)});
    for (const ShardState& state : states_) {
        const ParamBuffer& buffer = *state.buffer;
        const Labelled in_block(device, buffer.name());
        if (buffer.is_first_copy()) device.run(SumSquares{mine.slice_rows(buffer.number(), 1), buffer.own().gradient});
    }
    parameters_.mesh().all().all_reduce(mine).wait();
    return mine;
}

GradientNorm Optimizer::norm_from(std::span<const float> squares) const {
    GradientNorm norm;
    for (size_t i = 0; i + 1 < squares.size(); i++) {
        norm.value += squares[i];
        if (!std::isfinite(squares[i])) norm.fault = "gradient of " + parameters_.buffer_names()[i];
    }
    if (!std::isfinite(squares.back())) norm.fault = "loss";
    norm.value = std::sqrt(norm.value);
    return norm;
}

Tensor Optimizer::update(int64_t step, double lr, const Tensor& losses) {
    Device& device = parameters_.mesh().device();
    const Labelled labelled(device, Label{.pass = "optimizer"});
    Tensor squares = sum_squares(losses);
    const Tensor clip = device.empty(DType::fp32, 1);
    device.run(ClipFactor{clip, squares, settings_.clip});

    latest_step_ = step;
    AdamCoefficients coefficients{.one_minus_beta1 = static_cast<float>(1 - settings_.beta1),
                                  .one_minus_beta2 = static_cast<float>(1 - settings_.beta2),
                                  .eps = static_cast<float>(settings_.eps),
                                  .correction = static_cast<float>(1 / std::sqrt(1 - std::pow(settings_.beta2, step)))};
    for (const ShardState& state : states_) {
        ParamBuffer& buffer = *state.buffer;
        const Labelled in_block(device, buffer.name());
        const ParamBuffer::Shard& own = buffer.own();
        for (const Param& param : buffer.params()) {
            const Extent extent = Extent{param.offset, param.size()}.within(buffer.shard());
            const auto part = [&](const Tensor& tensor) { return tensor.slice_rows(extent.first, extent.count); };
            if (extent.count == 0) continue;
            const double rate = lr * param.lr_scale;
            coefficients.step_size = static_cast<float>(rate / (1 - std::pow(settings_.beta1, step)));
            coefficients.decay = static_cast<float>(param.is_matrix() ? 1 - rate * settings_.weight_decay : 1);
            device.run(AdamW{part(own.master), part(state[first_moment]), part(state[second_moment]),
                             part(own.gradient), own.weights.dtype() == DType::bf16 ? part(own.weights) : Tensor(),
                             clip, coefficients});
        }
    }
    parameters_.gather_replicated(false);
    return squares;
}

}  // namespace titanite
