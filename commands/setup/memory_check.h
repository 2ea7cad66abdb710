// What train and eval find out by dry runs before they start. `plan` goes by the same rules.
#pragma once

#include "commands/setup/machine.h"
#include "data/loader.h"

namespace titanite {

// What fits on every rank, so that all come to the same plan. Every rank must call this. If not even a short sample
// fits, that is an InputError, which names what would.
MemoryLimit agree_on_memory_limit(const Options& options, const ModelSpec& spec, const Machine& machine,
                                  const World& world);

// Likewise for a real batch. That limit is for one micro-batch, and a schedule such as GPipe keeps them all.
void check_batch_fits(const Options& options, const ModelSpec& spec, const Machine& machine, const World& world,
                      const Batch& batch);

// A micro-batch has the lesser of these.
int64_t wanted_micro_tokens(const Options& options, const Layout& layout, Backend backend);
int64_t fitting_micro_tokens(const MemoryLimit& limit);

// On each rank, as far as there are samples: a pipeline idles while it fills and drains.
inline int64_t least_micro_batches(const Layout& layout) {
    return layout.pipeline.stages > 1 ? 4 * layout.pipeline.stages : 1;
}

}  // namespace titanite
