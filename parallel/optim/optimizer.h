// AdamW with clipping by the global gradient norm. Each rank updates its own shards.
#pragma once

#include <string>
#include <vector>

#include "parallel/optim/state.h"

namespace titanite {

struct AdamSettings {
    double beta1 = 0.9;
    double beta2 = 0.999;
    double eps = 1e-8;
    double weight_decay = 0;  // of matrices; norms and biases have none
    double clip = 0;          // 0: no clipping
};

struct GradientNorm {
    double value = 0;
    // "loss", or "gradient of" the first block in the backward pass's order, if that is not finite. Then there has been
    // no update.
    std::string fault;
};

class Optimizer {
public:
    Optimizer(Parameters& parameters, const AdamSettings& settings);

    // Issues the update, which also clears the gradients, and does not wait for it. `step` counts from 1. If any rank's
    // gradient or `losses` are not finite, every rank leaves everything as it is.
    // The result is for norm_from(), and the same on every rank.
    Tensor update(int64_t step, double lr, const Tensor& losses);
    GradientNorm norm_from(std::span<const float> squares) const;
    int64_t latest_step() const { return latest_step_; }  // whose update has begun

    std::span<const ShardState> states() const { return states_; }  // of each buffer that this rank updates

private:
    Tensor sum_squares(const Tensor& losses);
    int64_t window() const;
    void update_shard(Conveyor& conveyor, const ShardState& state, double lr, const Tensor& clip) const;

    Parameters& parameters_;
    AdamSettings settings_;
    std::vector<ShardState> states_;
    int64_t latest_step_ = 0;
};

}  // namespace titanite
