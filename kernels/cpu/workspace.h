// Tensors for the length of one operation, which is made of other operations.
#pragma once

#include "core/tensor.h"
#include "kernels/cpu/threads.h"

namespace titanite::cpu {

// There can be one at a time, for up to two tensors of so many bytes together.
class Workspace {
public:
    explicit Workspace(int64_t bytes) : Workspace(bytes + 4 * Arena::alignment, scratch()) {}

    Tensor empty(DType dtype, int64_t rows, int64_t columns) { return {arena_, dtype, rows, columns}; }

private:
    Workspace(int64_t bytes, Scratch& memory)
        : arena_(reinterpret_cast<std::byte*>(memory.get(divide_up(bytes, sizeof(float)))), bytes) {}

    static Scratch& scratch() {
        thread_local Scratch memory;
        return memory;
    }

    Arena arena_;
};

}  // namespace titanite::cpu
