// AdamW, as torch.optim.AdamW. kernels/adamw.h has the formulas.
#include "kernels/adamw.h"

#include <cmath>

#include "parallel/optim/rule.h"

namespace titanite {
namespace {

class AdamWRule final : public UpdateRule {
public:
    explicit AdamWRule(const OptimizerOptions& options) : options_(options) {}

    std::vector<std::string> state_names() const override { return {first_moment, second_moment}; }

    void apply(const Update& update, std::span<const ShardState* const> shards) override {
        for (const ShardState* shard : shards) {
            update.for_elements(*shard, [this, &update](const Elements& x) {
                update.device.run(AdamW{x.master, x.state[0], x.state[1], x.gradient, x.rounded, update.clip,
                                        coefficients(update, x.param)});
            });
        }
    }

private:
    AdamCoefficients coefficients(const Update& update, const Param& param) const {
        const auto step = static_cast<double>(update.step);
        const double lr = update.lr * param.lr_scale;
        return {.one_minus_beta1 = static_cast<float>(1 - options_.beta1),
                .one_minus_beta2 = static_cast<float>(1 - options_.beta2),
                .eps = static_cast<float>(options_.eps),
                .step_size = static_cast<float>(lr / (1 - std::pow(options_.beta1, step))),
                .correction = static_cast<float>(1 / std::sqrt(1 - std::pow(options_.beta2, step))),
                .decay = static_cast<float>(param.is_matrix() ? 1 - lr * options_.weight_decay : 1)};
    }

    OptimizerOptions options_;
};

}  // namespace

std::unique_ptr<UpdateRule> adamw_rule(const OptimizerOptions& options) { return std::make_unique<AdamWRule>(options); }

}  // namespace titanite
