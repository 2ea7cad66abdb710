#include "parallel/optimizer.h"

#include <cmath>

#include "kernels/adamw.h"

namespace titanite {

Optimizer::Optimizer(Parameters& parameters, const AdamSettings& settings)
    : parameters_(parameters), settings_(settings) {
    Device& device = parameters_.mesh().device();
    for (ParamBuffer& buffer : parameters.buffers()) {
        if (!buffer.kind().trained) continue;
        const int64_t count = buffer.shard().count;
        moments_.push_back({&buffer, device.zeros(DType::fp32, count), device.zeros(DType::fp32, count)});
    }
}

GradientNorm Optimizer::gradient_norm() {
    Device& device = parameters_.mesh().device();
    const Labelled labelled(device, Label{.pass = "optimizer"});
    const Tensor mine = device.zeros(DType::fp32, std::ssize(parameters_.buffer_names()));
    for (const Moments& moments : moments_) {
        const ParamBuffer& buffer = *moments.buffer;
        const Labelled in_block(device, buffer.name());
        if (buffer.is_first_copy()) device.run(SumSquares{mine.slice_rows(buffer.number(), 1), buffer.own().gradient});
    }
    const std::vector<float> squares = device.download<float>(parameters_.mesh().all().all_reduce(mine));

    GradientNorm norm;
    for (size_t i = 0; i < squares.size(); i++) {
        norm.value += squares[i];
        if (!std::isfinite(squares[i])) norm.first_fault = parameters_.buffer_names()[i];
    }
    norm.value = std::sqrt(norm.value);
    return norm;
}

void Optimizer::update(int64_t step, double lr, double norm) {
    const Labelled labelled(parameters_.mesh().device(), Label{.pass = "optimizer"});
    AdamCoefficients coefficients{
        .clip = static_cast<float>(settings_.clip > 0 ? std::min(1.0, settings_.clip / (norm + 1e-6)) : 1),
        .one_minus_beta1 = static_cast<float>(1 - settings_.beta1),
        .one_minus_beta2 = static_cast<float>(1 - settings_.beta2),
        .eps = static_cast<float>(settings_.eps),
        .correction = static_cast<float>(1 / std::sqrt(1 - std::pow(settings_.beta2, step)))};
    for (const Moments& moments : moments_) {
        ParamBuffer& buffer = *moments.buffer;
        const Labelled in_block(parameters_.mesh().device(), buffer.name());
        const ParamBuffer::Shard& own = buffer.own();
        for (const Param& param : buffer.params()) {
            const Extent extent = Extent{param.offset, param.size()}.within(buffer.shard());
            const auto part = [&](const Tensor& tensor) { return tensor.slice_rows(extent.first, extent.count); };
            if (extent.count == 0) continue;
            const double rate = lr * param.lr_scale;
            coefficients.step_size = static_cast<float>(rate / (1 - std::pow(settings_.beta1, step)));
            coefficients.decay = static_cast<float>(param.is_matrix() ? 1 - rate * settings_.weight_decay : 1);
            parameters_.mesh().device().run(
                AdamW{part(own.master), part(moments.m), part(moments.v), part(own.gradient),
                      own.weights.dtype() == DType::bf16 ? part(own.weights) : Tensor(), coefficients});
        }
    }
    parameters_.gather_replicated(false);
}

}  // namespace titanite
