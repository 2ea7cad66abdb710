// How much memory a step takes, found by running it on the null device.
#pragma once

#include <span>

#include "data/packing.h"
#include "model/model.h"
#include "parallel/optim/optimizer.h"
#include "parallel/trace/calls.h"

namespace titanite {

// What the null device stands in for.
struct Imitation {
    Backend backend = Backend::cpu;
    Transport transport = Transport::mpi;
    double skew = 1;  // see Device::supposed_skew
};

// One rank's memory. The first five are bytes, and add up to the peak.
struct Footprint {
    int64_t weights = 0;  // that it keeps, in the type of the arithmetic
    int64_t gradients = 0;
    int64_t optimizer = 0;    // the moments, and in bf16 the masters
    int64_t activations = 0;  // the most at any time
    int64_t workspace = 0;    // gathered weights, whole gradients, scratch, and the arena's gaps
    int64_t peak = 0;
    int64_t kept_elements = 0;
    int64_t host = 0;  // the bytes that are offloaded, which none of the others count
};

// One rank's model and optimizer, with no memory behind them.
class DryRun {
public:
    DryRun(const ModelSpec& spec, const Layout& layout, int rank, const Imitation& imitation = {});

    Mesh& mesh() { return mesh_; }
    Parameters& parameters() { return model_.parameters(); }
    int64_t host_bytes() { return device_->host().arena().peak(); }

    // Forward, backward and update. Without `micro_batches`, the labels are taken to be evenly spread.
    Footprint step(const BatchPlan& plan, std::span<const PackedSamples> micro_batches = {});

private:
    std::unique_ptr<Device> device_;
    Mesh mesh_;
    Model model_;
    std::optional<Optimizer> optimizer_;
};

struct MemoryCheck {
    MemoryLimit limit;        // the most that one micro-batch can hold
    int64_t least_bytes = 0;  // what a step with the shortest of samples takes
    int64_t patches_per_token = 1;

    bool fits() const { return limit.tokens > 0; }
};

MemoryCheck find_memory_limit(const ModelSpec& spec, const Layout& layout, int rank, const Imitation& imitation,
                              int64_t memory_bytes, int64_t batch_size);

// What holds on all of these ranks.
MemoryCheck worst_of(const std::vector<MemoryCheck>& checks);

// The bytes by which a real batch would overrun a rank's memory; 0 if it fits. A batch within `limit` seldom does, but
// that is for like micro-batches on all ranks, and GPipe keeps any number of them.
int64_t excess_of(const ModelSpec& spec, Layout layout, int rank, const Imitation& imitation, int64_t memory_bytes,
                  const MemoryLimit& limit, const BatchPlan& plan, std::span<const PackedSamples> micro_batches);

}  // namespace titanite
