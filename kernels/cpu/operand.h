// An input of a matmul, where it lies.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "kernels/cpu/lookahead.h"

namespace titanite::cpu {

template <class T>
struct Operand {
    const T* data;
    int64_t stride;   // between stored rows
    bool transposed;  // the matrix is the transpose of what is stored

    Operand at(int64_t row, int64_t column) const {
        return {data + (transposed ? column * stride + row : row * stride + column), stride, transposed};
    }
    Region region(int64_t rows, int64_t columns) const {
        return transposed ? Region::of(data, stride, columns, rows) : Region::of(data, stride, rows, columns);
    }
    Operand transpose() const { return {data, stride, !transposed}; }
};

}  // namespace titanite::cpu
