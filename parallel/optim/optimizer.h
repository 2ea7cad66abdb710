// Clips the gradient by its global norm, and has each rank update its own shards by the run's rules: see rule.h.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "parallel/optim/rule.h"
#include "parallel/optim/sparse_update.h"

namespace titanite {

struct GradientNorm {
    double value = 0;
    // "loss", or "gradient of" the first block in the backward pass's order, if that is not finite. Then there has been
    // no update.
    std::string fault;
};

class Optimizer {
public:
    Optimizer(Parameters& parameters, const OptimizerOptions& options);

    // Issues the update, which also clears the gradients, and does not wait for it. `step` counts from 1. If any rank's
    // gradient or `losses` are not finite, every rank leaves everything as it is.
    // The result is for norm_from(), and the same on every rank.
    Tensor update(int64_t step, double lr, const Tensor& losses);
    GradientNorm norm_from(std::span<const float> squares) const;
    int64_t latest_step() const { return latest_step_; }  // whose update has begun

    std::span<const ShardState> states() const { return states_; }  // of each buffer that this rank updates

private:
    Tensor sum_squares(const Tensor& losses, std::vector<SparseUpdate>& sparse);
    int64_t window() const;

    struct Assignment {
        std::unique_ptr<UpdateRule> rule;
        std::vector<const ShardState*> shards;
    };

    Parameters& parameters_;
    double clip_;
    double adagrad_eps_;
    std::vector<ShardState> states_;
    std::map<OptimizerKind, Assignment> rules_;
    int64_t latest_step_ = 0;
};

}  // namespace titanite
