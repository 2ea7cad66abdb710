#include "parallel/optim/optimizer.h"

#include <cmath>

#include "kernels/adamw.h"

namespace titanite {
namespace {

std::unique_ptr<UpdateRule> make_rule(OptimizerKind kind, const OptimizerOptions& options) {
    if (kind == OptimizerKind::muon) return muon_rule(options);
    if (kind == OptimizerKind::adagrad) return adagrad_rule(options);
    return adamw_rule(options);
}

// Muon leaves to AdamW whatever is not declared as its matrices.
OptimizerKind rule_for(const ParamBuffer& buffer, OptimizerKind kind) {
    return kind == OptimizerKind::muon && !buffer.kind().for_muon ? OptimizerKind::adamw : kind;
}

}  // namespace

Optimizer::Optimizer(Parameters& parameters, const OptimizerOptions& options)
    : parameters_(parameters), clip_(options.clip), adagrad_eps_(options.adagrad_eps) {
    states_.reserve(parameters.buffers().size());  // the rules point into it
    for (ParamBuffer& buffer : parameters.buffers()) {
        if (!buffer.kind().trained) continue;
        if (buffer.kind().sparse) {
            states_.push_back(SparseUpdate::make_state(buffer));
            continue;
        }
        const OptimizerKind kind = rule_for(buffer, options.kind);
        auto& [rule, shards] = rules_[kind];
        if (!rule) rule = make_rule(kind, options);
        shards.push_back(&states_.emplace_back(buffer, rule->state_names()));
    }
}

// A sum for each of the model's buffers, then one for the losses. Each element of the gradient counts once, however
// many ranks have a copy of its shard. For a sparse buffer this is the first half of its update.
Tensor Optimizer::sum_squares(const Tensor& losses, std::vector<SparseUpdate>& sparse) {
    Device& device = parameters_.mesh().device();
    Tensor mine = device.zeros(DType::fp32, std::ssize(parameters_.buffer_names()) + 1);
    device.run(SumSquares{mine.slice_rows(mine.rows() - 1, 1), losses.reshape(losses.size(), 1)});
    std::vector<ParamBuffer*> counted;
    for (const ShardState& state : states_) {
        if (state.buffer->kind().sparse) {
            sparse.emplace_back(state, mine.slice_rows(state.buffer->number(), 1));
        } else if (state.buffer->is_first_copy()) {
            counted.push_back(state.buffer);
        }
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
    std::vector<SparseUpdate> sparse;
    Tensor squares = sum_squares(losses, sparse);
    const Tensor clip = device.empty(DType::fp32, 1);
    device.run(ClipFactor{clip, squares, clip_});

    latest_step_ = step;
    Swapper swapper(device, window());
    const Update update{device, swapper, step, lr, clip};
    for (const auto& [kind, assigned] : rules_) assigned.rule->apply(update, assigned.shards);
    swapper.finish();
    for (SparseUpdate& rows : sparse) rows.apply(lr, adagrad_eps_, clip);
    parameters_.gather_replicated(false);
    return squares;
}

// Of offloaded state: long enough for a copy to reach the bus's speed, and yet a small share of the whole.
int64_t Optimizer::window() const {
    int64_t elements = 0;
    for (const ShardState& state : states_) elements += state.buffer->shard().count;
    return std::clamp<int64_t>(round_up(elements / 64, 4096), 4096, 1 << 23);
}

}  // namespace titanite
