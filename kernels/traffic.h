// How many bytes an operation reads and writes, which for most is what limits their speed.
#pragma once

#include "kernels/op.h"

namespace titanite {

// Each tensor counts once if it is read, and once if it is written.
inline int64_t bytes_moved(const OpInfo& info) {
    if (info.is_matmul && info.flops == 0) return 0;  // without tokens, it does not read its weights either
    int64_t sum = 0;
    for (const TensorList* list : {&info.reads, &info.writes}) {
        for (const Tensor* tensor : *list) sum += tensor != nullptr ? tensor->bytes() : 0;
    }
    return sum - info.untouched_bytes;
}

}  // namespace titanite
