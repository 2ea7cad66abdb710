#include "parallel/optim/optimizer.h"

#include <cmath>

#include "kernels/adamw.h"
#include "kernels/elementwise.h"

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
    std::vector<ParamBuffer*> counted;
    for (const ShardState& state : states_) {
        if (state.buffer->is_first_copy()) counted.push_back(state.buffer);
    }
    for (size_t i = 0; i < counted.size(); i++) {
        ParamBuffer& buffer = *counted[i];
        const Labelled in_block(device, buffer.name());
        const Tensor gradient = buffer.own_gradient().load().slice_rows(0, buffer.shard().count);
        if (i + 1 < counted.size()) counted[i + 1]->own_gradient().start_load();
        device.run(SumSquares{mine.slice_rows(buffer.number(), 1), gradient});
        buffer.own_gradient().drop();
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
    Conveyor conveyor(device, window());
    for (const ShardState& state : states_) update_shard(conveyor, state, lr, clip);
    conveyor.finish();
    parameters_.gather_replicated(false);
    return squares;
}

// Of offloaded state: long enough for a copy to reach the bus's speed, and yet a small share of the whole.
int64_t Optimizer::window() const {
    int64_t elements = 0;
    for (const ShardState& state : states_) elements += state.buffer->shard().count;
    return std::clamp<int64_t>(round_up(elements / 64, 4096), 4096, 1 << 23);
}

void Optimizer::update_shard(Conveyor& conveyor, const ShardState& state, double lr, const Tensor& clip) const {
    Device& device = parameters_.mesh().device();
    const ParamBuffer& buffer = *state.buffer;
    const Labelled in_block(device, buffer.name());
    const ParamBuffer::Shard& own = buffer.own();
    const Tensor weights = own.weights.dtype() == DType::bf16 ? own.weights : Tensor();
    // Offloaded weights are not fetched, so all of them must be made anew, even by a step that changes nothing.
    const bool rounds_apart = device.host().holds(weights);

    const auto adamw = [=, this, &device, &buffer](Extent window, const std::vector<Tensor>& operands) {
        const auto step = static_cast<double>(latest_step_);
        AdamCoefficients coefficients{
            .one_minus_beta1 = static_cast<float>(1 - settings_.beta1),
            .one_minus_beta2 = static_cast<float>(1 - settings_.beta2),
            .eps = static_cast<float>(settings_.eps),
            .correction = static_cast<float>(1 / std::sqrt(1 - std::pow(settings_.beta2, step)))};
        for (const Param& param : buffer.params()) {
            const Extent extent = Extent{param.offset - buffer.shard().first, param.size()}.within(window);
            const auto part = [&](int operand) { return operands[operand].slice_rows(extent.first, extent.count); };
            if (extent.count == 0) continue;
            const double rate = lr * param.lr_scale;
            coefficients.step_size = static_cast<float>(rate / (1 - std::pow(settings_.beta1, step)));
            coefficients.decay = static_cast<float>(param.is_matrix() ? 1 - rate * settings_.weight_decay : 1);
            device.run(AdamW{part(0), part(1), part(2), part(3), weights && !rounds_apart ? part(4) : Tensor(), clip,
                             coefficients});
        }
        if (rounds_apart) device.run(Copy{operands[4], operands[0]});
    };
    conveyor.carry({{own.master, true, true},
                    {state[first_moment], true, true},
                    {state[second_moment], true, true},
                    {own.gradient, true, false},
                    {weights, false, true}},
                   adamw);
}

}  // namespace titanite
