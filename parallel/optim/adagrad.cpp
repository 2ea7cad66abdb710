// Adagrad, as torch.optim.Adagrad. kernels/adagrad.h has the formulas.
#include "kernels/adagrad.h"

#include "parallel/optim/rule.h"

namespace titanite {
namespace {

class AdagradRule final : public UpdateRule {
public:
    explicit AdagradRule(const OptimizerOptions& options) : options_(options) {}

    std::vector<std::string> state_names() const override { return {sum_of_squares}; }

    void apply(const Update& update, std::span<const ShardState* const> shards) override {
        for (const ShardState* shard : shards) {
            update.for_elements(*shard, [this, &update](const Elements& x) {
                const AdagradCoefficients coefficients{
                    .lr = static_cast<float>(update.lr * x.param.lr_scale),
                    .eps = static_cast<float>(options_.adagrad_eps),
                    .weight_decay = static_cast<float>(x.param.is_matrix() ? options_.weight_decay : 0)};
                update.device.run(Adagrad{x.master, x.state[0], x.gradient, x.rounded, update.clip, coefficients});
            });
        }
    }

private:
    OptimizerOptions options_;
};

}  // namespace

std::unique_ptr<UpdateRule> adagrad_rule(const OptimizerOptions& options) {
    return std::make_unique<AdagradRule>(options);
}

}  // namespace titanite
