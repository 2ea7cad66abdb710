// AdamW with clipping by the global gradient norm. Each rank updates its own shards.
#pragma once

#include <string>
#include <vector>

#include "parallel/param.h"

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
    std::string first_fault;  // the first block, in the backward pass's order, whose gradient is not finite
};

class Optimizer {
public:
    Optimizer(Parameters& parameters, const AdamSettings& settings);

    // The same on every rank. Each element counts once, however many ranks have a copy of its shard.
    GradientNorm gradient_norm();

    // Also clears the gradients. `step` counts from 1.
    void update(int64_t step, double lr, double norm);

    // Of this rank's shard of each buffer that it updates.
    struct Moments {
        ParamBuffer* buffer;
        Tensor m;
        Tensor v;
    };
    const std::vector<Moments>& moments() const { return moments_; }

private:
    Parameters& parameters_;
    AdamSettings settings_;
    std::vector<Moments> moments_;
};

}  // namespace titanite
