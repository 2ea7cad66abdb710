// What a test can make the stand-in for cuDNN do, and what it can see of it.
#pragma once

#include <cstdint>

namespace titanite::simt {

struct CudnnControls {
    int64_t version = 91900;
    bool declines = false;
    int64_t extra_workspace_bytes = 0;

    int builds = 0;
    int forwards = 0;
    int backwards = 0;
    int deterministic_backwards = 0;
};

CudnnControls& cudnn_controls();

}  // namespace titanite::simt
