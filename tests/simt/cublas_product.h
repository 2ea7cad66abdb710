// The matrix product behind the stand-in for cuBLASLt: which ones are legal, and their arithmetic.
#pragma once

#include <cstdint>
#include <string>

#include "core/dtype.h"
#include "tests/simt/region.h"

namespace titanite::simt {

// Column-major, as stored.
struct MatrixLayout {
    DType type;
    int64_t rows;
    int64_t columns;
    int64_t ld;

    bool operator==(const MatrixLayout&) const = default;
    Region at(const void* data) const { return {data, rows * size_of(type), columns, ld * size_of(type)}; }
};

// D = alpha op(A) op(B) + beta C + bias, as far as the heuristic sees it.
struct ProductShape {
    MatrixLayout a, b, c, d;
    bool transpose_a, transpose_b;
    bool has_bias;

    int64_t depth() const { return transpose_a ? a.rows : a.columns; }
    std::string text() const;  // different for any two shapes
    void check() const;
};

struct Product {
    ProductShape shape;
    float alpha, beta;
    const void *a, *b, *c, *bias;
    void* d;

    void check(const Region& workspace) const;
    void compute() const;
};

}  // namespace titanite::simt
