// For running the program on the emulator's GPUs.
#pragma once

#include "tests/support/reference_case.h"

namespace titanite::test {

inline const Words on_gpu{"--device", "cuda"};

// An environment.
inline Words emulated() { return {use_program("simt/titanite")}; }

}  // namespace titanite::test
