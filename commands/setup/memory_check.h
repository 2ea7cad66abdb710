// What train and eval find out by dry runs before they start. `plan` goes by the same rules.
#pragma once

#include "commands/setup/machine.h"
#include "data/loader.h"
#include "model/memory.h"

namespace titanite {

// What fits on every rank, so that all come to the same plan. Every rank must call this. If not even a short sample
// fits, that is an InputError, which names what would.
MemoryLimits agree_on_memory_limits(const Options& options, const ModelSpec& spec, const Machine& machine,
                                    const World& world);

// For a batch that overruns a rank's memory by `excess` bytes, however it is packed. Every rank must call this.
[[noreturn]] void refuse_batch(int64_t step, int64_t excess, const Options& options, const ModelSpec& spec,
                               const Machine& machine, const World& world);

// Under --offload all, each micro-batch brings the whole model over PCIe, and only a long one hides that. Recomputing
// costs less, so --recompute auto passes over a `limit` that leaves them short.
bool starves_gpu(const MemoryLimit& limit, const Options& options, const Layout& layout, Backend backend);

// Those of a run, but with no limit on memory.
PackingRules packing_rules(const Options& options, const Layout& layout, Backend backend);

}  // namespace titanite
