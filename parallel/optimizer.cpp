#include "parallel/optimizer.h"

#include <cmath>

#include "kernels/adamw.h"

namespace titanite {

Optimizer::Optimizer(Parameters& parameters, const AdamSettings& settings)
    : group_(parameters.group()), settings_(settings) {
    Device& device = group_.device();
    for (ParamBuffer& buffer : parameters.buffers()) {
        if (!buffer.kind().trained) continue;
        const int64_t count = buffer.shard().count;
        moments_.push_back({&buffer, device.zeros(DType::fp32, count), device.zeros(DType::fp32, count)});
    }
}

GradientNorm Optimizer::gradient_norm() {
    Device& device = group_.device();
    const Tensor mine = device.empty(DType::fp32, std::ssize(moments_));
    for (int64_t i = 0; i < mine.rows(); i++)
        device.run(SumSquares{mine.slice_rows(i, 1), moments_[i].buffer->own().gradient});
    const std::vector<float> squares = device.download<float>(group_.all_reduce(mine));

    GradientNorm norm;
    for (size_t i = 0; i < squares.size(); i++) {
        norm.value += squares[i];
        if (!std::isfinite(squares[i])) norm.first_fault = moments_[i].buffer->name();
    }
    norm.value = std::sqrt(norm.value);
    return norm;
}

void Optimizer::update(int64_t step, double lr, double norm) {
    AdamCoefficients coefficients{
        .clip = static_cast<float>(settings_.clip > 0 ? std::min(1.0, settings_.clip / (norm + 1e-6)) : 1),
        .one_minus_beta1 = static_cast<float>(1 - settings_.beta1),
        .one_minus_beta2 = static_cast<float>(1 - settings_.beta2),
        .eps = static_cast<float>(settings_.eps),
        .step_size = static_cast<float>(lr / (1 - std::pow(settings_.beta1, step))),
        .correction = static_cast<float>(1 / std::sqrt(1 - std::pow(settings_.beta2, step)))};
    for (const Moments& moments : moments_) {
        ParamBuffer& buffer = *moments.buffer;
        const ParamBuffer::Shard& own = buffer.own();
        for (const Param& param : buffer.params()) {
            const Extent extent = Extent{param.offset, param.size()}.within(buffer.shard());
            const auto part = [&](const Tensor& tensor) { return tensor.slice_rows(extent.first, extent.count); };
            if (extent.count == 0) continue;
            coefficients.decay = static_cast<float>(param.is_matrix() ? 1 - lr * settings_.weight_decay : 1);
            group_.device().run(AdamW{part(own.master), part(moments.m), part(moments.v), part(own.gradient),
                                      own.weights.dtype() == DType::bf16 ? part(own.weights) : Tensor(), coefficients});
        }
        buffer.drop_weights();  // a replicated copy is out of date now, and its next use gathers it again
    }
}

}  // namespace titanite
