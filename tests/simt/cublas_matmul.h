// The matmul behind the stand-in for cuBLASLt: which ones are legal, and their arithmetic.
#pragma once

#include <library_types.h>

#include <cstdint>
#include <string>

#include "core/dtype.h"
#include "tests/simt/region.h"

namespace titanite::simt {

inline bool is_fp8(cudaDataType type) { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
inline int64_t size_of(cudaDataType type) { return is_fp8(type) ? 1 : type == CUDA_R_16BF ? 2 : 4; }

// Column-major, as stored.
struct MatrixLayout {
    cudaDataType type;
    int64_t rows;
    int64_t columns;
    int64_t ld;

    bool operator==(const MatrixLayout&) const = default;
    Region at(const void* data) const { return {data, rows * size_of(type), columns, ld * size_of(type)}; }
};

// D = alpha (a_scale op(A)) (b_scale op(B)) + beta C + bias, as far as the heuristic sees it.
struct MatmulShape {
    MatrixLayout a, b, c, d;
    bool transpose_a, transpose_b;
    bool has_bias;
    bool fast_accumulation;
    bool has_scales;  // one or both

    int64_t depth() const { return transpose_a ? a.rows : a.columns; }
    std::string text() const;  // different for any two shapes
    void check() const;
};

struct CublasMatmul {
    MatmulShape shape;
    float alpha, beta;
    const void *a, *b, *c, *bias;
    void* d;
    const float *a_scale, *b_scale;  // on the device; null is 1

    void check(const Region& workspace) const;
    void compute() const;
};

}  // namespace titanite::simt
