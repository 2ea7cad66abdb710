// For kernels that take a row at a time. While one works on a row that is in the cache, it reads nothing from memory,
// so the processor's own prefetching stops. They therefore ask for the next row first.
#pragma once

#include "core/tensor.h"

namespace titanite::cpu {

// Starts to bring `count` elements into the cache. They need not exist.
template <class T>
void prefetch(const T* first, int64_t count) {
    for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(first + i);
    asm volatile("");  // or g++ finds that the function has no effect, and drops the calls
}

// That row of each tensor that has it.
template <class... Tensors>
void prefetch_row(int64_t row, const Tensors&... tensors) {
    for (const Tensor* x : {&tensors...}) {
        const int64_t size = size_of(x->dtype());
        if (row < x->rows()) prefetch(x->address() + row * x->stride() * size, x->columns() * size);
    }
}

}  // namespace titanite::cpu
