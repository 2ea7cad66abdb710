// An input of a matmul, where it lies.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace titanite::cpu {

template <class T>
struct Operand {
    const T* data;
    int64_t stride;   // between stored rows
    bool transposed;  // the matrix is the transpose of what is stored

    Operand at(int64_t row, int64_t column) const {
        return {data + (transposed ? column * stride + row : row * stride + column), stride, transposed};
    }
    Operand transpose() const { return {data, stride, !transposed}; }
};

}  // namespace titanite::cpu
