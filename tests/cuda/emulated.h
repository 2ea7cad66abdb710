// For running the program on the emulator's GPUs.
#pragma once

#include "tests/support/reference_case.h"

namespace titanite::test {

inline const Words on_gpu{"--device", "cuda"};

// An environment. `settings` are words like "TITANITE_SIMT_SEED=1".
inline Words emulated(const Words& settings = {}) { return Words{use_program("simt/titanite")} + settings; }

}  // namespace titanite::test
