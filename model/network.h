// What differs between kinds of model: their blocks, and how a batch reaches those. The step, the runner, the
// optimizer, checkpoints and `plan` are the same for all.
#pragma once

#include "model/micro_batch.h"
#include "parallel/runner.h"

namespace titanite {

struct ModelSpec;

class Network {
public:
    virtual ~Network() = default;

    // For each micro-batch, when its turn comes. Sizes come from the plan, so on the null device there are no samples.
    virtual MicroBatch upload(const Model& model, const BatchPlan& plan, int index,
                              const PackedSamples& samples) const = 0;

    // Before the first of those, and after the last one's backward pass.
    virtual void begin_batch(const BatchPlan& /*plan*/, std::span<const PackedSamples> /*micro_batches*/,
                             bool /*training*/) {}
    virtual void end_batch() {}

    // One that looks ahead may be shown, before a step of training, the batch of the step after. That must stay where
    // it is for the length of the step.
    virtual bool looks_ahead() const { return false; }
    virtual void expect(const BatchPlan& /*plan*/, std::span<const PackedSamples> /*micro_batches*/) {}

    virtual std::string describe() const { return ""; }  // any choices of its own, for the start of a run

    // Every rank describes the whole model. The runner gives memory only to the blocks that are on this one.
    std::vector<PlacedBlock> blocks;
};

// The one that `spec` calls for, which must outlive it.
std::unique_ptr<Network> make_network(Parameters& parameters, const ModelSpec& spec);
std::unique_ptr<Network> make_transformer(Parameters& parameters, const ModelSpec& spec);

}  // namespace titanite
