// How much memory a step takes, found by running it on the null device.
#pragma once

#include "data/sample_reader.h"
#include "model/model.h"

namespace titanite {

// The arena's high-water mark on one rank, once the model is built and has run a step with this plan.
int64_t peak_bytes(const ModelSpec& spec, const Layout& layout, const BatchPlan& plan, int rank,
                   Backend backend = Backend::cpu);

// The most that one micro-batch can hold on this rank. If not even a short sample fits, that is an
// InputError.
MemoryLimit find_memory_limit(const ModelSpec& spec, const Mesh& mesh, int64_t batch_size);

}  // namespace titanite
