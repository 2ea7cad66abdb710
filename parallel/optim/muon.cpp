// Muon, as torch.optim.Muon with adjust_lr_fn="match_rms_adamw". For each matrix w of m x n:
//
//     u = the gradient, with Nesterov momentum             on every rank, for its shard
//     o = u with all its singular values made about 1      on the one rank that owns the matrix: muon_round.h
//     w = (1 - lr weight_decay) w - 0.2 sqrt(max(m, n)) lr o
//
// The factor gives the step about the size of AdamW's, so one learning rate serves both.
#include "kernels/muon.h"

#include <cmath>

#include "parallel/optim/muon_round.h"
#include "parallel/optim/newton_schulz.h"
#include "parallel/optim/rule.h"

namespace titanite {
namespace {

class MuonRule final : public UpdateRule {
public:
    explicit MuonRule(const OptimizerOptions& options) : options_(options) {}

    std::vector<std::string> state_names() const override { return {momentum_buffer}; }

    void apply(const Update& update, std::span<const ShardState* const> shards) override {
        if (rounds_.empty()) rounds_ = plan_muon_rounds(shards);
        for (const MuonRound& round : rounds_) {
            const Labelled in_block(update.device, round.first_buffer().name());
            const Tensor u = update.device.workspace(round.first_buffer().kind().dtype, round.elements());
            for (const MuonRound::Segment& segment : round.segments()) add_momentum(update, segment, u);
            update.swapper.finish();

            Tensor mine = round.gather(u);
            for (const MuonRound::Stack& stack : round.stacks()) {
                const Tensor x = mine.slice_rows(stack.first, stack.count * stack.rows * stack.columns);
                orthogonalize(update.device, x.reshape(stack.count * stack.rows, stack.columns), stack.count);
            }
            round.scatter(u, std::move(mine));

            for (const MuonRound::Segment& segment : round.segments()) take_step(update, segment, u);
        }
    }

private:
    void add_momentum(const Update& update, const MuonRound::Segment& segment, const Tensor& u) const {
        const ParamBuffer& buffer = *segment.state->buffer;
        const Labelled in_block(update.device, buffer.name());
        const auto rest = static_cast<float>(1 - options_.muon_momentum);
        update.swapper.run({{segment.of_round(u), false, true},
                            {segment.of_shard((*segment.state)[momentum_buffer]), true, true},
                            {segment.of_shard(buffer.own().gradient), true, false}},
                           [&update, rest](Extent, const std::vector<Tensor>& x) {
                               update.device.run(MuonMomentum{x[0], x[1], x[2], update.clip, rest});
                           });
    }

    void take_step(const Update& update, const MuonRound::Segment& segment, const Tensor& o) const {
        const ParamBuffer& buffer = *segment.state->buffer;
        const Labelled in_block(update.device, buffer.name());
        const double lr = update.lr * segment.param->lr_scale;
        const auto step_size = static_cast<float>(0.2 * std::sqrt(segment.longer_side) * lr);
        const auto decay = static_cast<float>(1 - lr * options_.weight_decay);
        update.swapper.run({{segment.of_shard(buffer.own().master), true, true},
                            {segment.of_shard(Update::rounded_weights(buffer)), false, true},
                            {segment.of_round(o), true, false}},
                           [&update, &buffer, step_size, decay](Extent, const std::vector<Tensor>& x) {
                               Update::with_rounding(buffer, x[0], x[1], [&](const Tensor& rounded) {
                                   update.device.run(MuonStep{x[0], rounded, x[2], update.clip, step_size, decay});
                               });
                           });
    }

    OptimizerOptions options_;
    std::vector<MuonRound> rounds_;
};

}  // namespace

std::unique_ptr<UpdateRule> muon_rule(const OptimizerOptions& options) { return std::make_unique<MuonRule>(options); }

}  // namespace titanite
