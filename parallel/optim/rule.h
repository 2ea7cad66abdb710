// An update rule turns gradients into new weights. Clipping, checkpoints, offloading and dry runs are the same for all.
//
// To add one, copy adagrad.cpp, which is the shortest. Declare its function below and its state's names in state.h,
// name it in options.h, and choose it in optimizer.cpp. In commands/, flags.cpp has its flags, and
// setup/training_defaults.h their defaults and the line that describes it.
#pragma once

#include <memory>

#include "parallel/optim/options.h"
#include "parallel/optim/state.h"

namespace titanite {

// Consecutive elements of one parameter, on the device.
struct Elements {
    const Param& param;
    Tensor master;
    Tensor gradient;
    std::vector<Tensor> state;  // in the order of the rule's names
    Tensor rounded;             // if present, the rule writes the new weights there too, in bf16
};

// One step's update.
struct Update {
    Device& device;
    Swapper& swapper;  // brings offloaded tensors to the device
    int64_t step;      // from 1
    double lr;
    Tensor clip;  // multiplies the gradients. If it is NaN, nothing may change

    // Calls `work` for all of a shard, a part at a time. It may be put off until the swapper is finished.
    void for_elements(const ShardState& state, const std::function<void(const Elements&)>& work) const;

    // The shard's weights in bf16, if it has them.
    static Tensor rounded_weights(const ParamBuffer& buffer);
    // For those, on the device: calls work(where to round the new weights to). Offloaded weights are not fetched, so
    // all of them must be made anew from `master`, even by a step that changes nothing.
    static void with_rounding(const ParamBuffer& buffer, const Tensor& master, const Tensor& rounded,
                              const std::function<void(const Tensor&)>& work);
};

class UpdateRule {
public:
    virtual ~UpdateRule() = default;

    // What it keeps for each element, beside the master. Checkpoints hold these names, so they never change.
    virtual std::vector<std::string> state_names() const = 0;

    // It is given the same shards in every step.
    virtual void apply(const Update& update, std::span<const ShardState* const> shards) = 0;
};

std::unique_ptr<UpdateRule> adamw_rule(const OptimizerOptions& options);
std::unique_ptr<UpdateRule> adagrad_rule(const OptimizerOptions& options);
std::unique_ptr<UpdateRule> muon_rule(const OptimizerOptions& options);

}  // namespace titanite
