// Has cuDNN compile its plans for a run's attention before the first step. In mid-run, one rank's second of compiling
// would hold up all the others.
#pragma once

#include "commands/setup/machine.h"

namespace titanite {

// It does nothing where cuDNN is not used.
void prepare_attention(const Machine& machine, const ModelSpec& spec, int64_t batch_size, int64_t micro_tokens);

}  // namespace titanite
