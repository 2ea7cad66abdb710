// What train and eval find out by dry runs before they start. `plan` goes by the same rules.
#pragma once

#include "commands/setup/machine.h"
#include "data/loader.h"
#include "model/memory.h"

namespace titanite {

// What an error about memory goes on to say: flags that would fit, or nothing. Only rank 0 is asked.
using MemoryAdvice = std::function<std::string()>;

// Every rank must make one, and make the same calls.
struct MemoryGuard {
    // What fits on every rank, so that all come to the same plan. If not even a short sample fits, that is an
    // InputError.
    MemoryLimits agree_on_limits(std::optional<Recompute> asked, const BatchSettings& batch) const;

    // For a batch that overruns a rank's memory by `excess` bytes, however it is packed.
    [[noreturn]] void refuse_batch(int64_t step, int64_t excess) const;

    const ModelSpec& spec;
    const Machine& machine;
    const World& world;
    MemoryAdvice advice;
};

// Under --offload all, each micro-batch brings the whole model over PCIe, and only a long one hides that. Recomputing
// costs less, so --recompute auto passes over a `limit` that leaves them short.
bool starves_gpu(const MemoryLimit& limit, const BatchSettings& batch, const Layout& layout, Backend backend);

// Those of a run, but with no limit on memory.
PackingRules packing_rules(const BatchSettings& batch, const Layout& layout, Backend backend);

}  // namespace titanite
