// The sizes at which `titanite check` tries each operation.
#pragma once

#include "kernels/bench/cases.h"

namespace titanite::bench {

// Sizes at which kernels go wrong, small enough for the emulator.
void add_awkward_cases(Cases& cases, const Implementations& attention);
void add_awkward_attention(Cases& cases);
void add_awkward_delta_rule(Cases& cases);  // a part of those
// Sizes that fill a real GPU, and offsets beyond 2^31.
void add_large_cases(Cases& cases, const Implementations& attention);

}  // namespace titanite::bench
