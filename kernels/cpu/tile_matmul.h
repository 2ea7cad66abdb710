// The innermost matmul, whose sums stay in registers. Large ones (gemm.h) and attention are loops round it.
#pragma once

#include "kernels/cpu/lookahead.h"
#include "kernels/cpu/vector.h"

namespace titanite::cpu {

// A block of sums fills most of the vector registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
constexpr int block_rows = 6;
constexpr int block_vectors = vector_lanes / 4;
constexpr int block_columns = block_vectors * vector_lanes;

// The left operand is read one word at a time, so it can as well be a transpose.
struct AnyLayout {
    const float* data;
    int64_t row_step;
    int64_t column_step;

    AnyLayout from_row(int64_t row) const { return {data + row * row_step, row_step, column_step}; }
};
inline AnyLayout plain(Rows x) { return {x.data, x.stride, 1}; }
inline AnyLayout transposed(Rows x) { return {x.data, 1, x.stride}; }

// The right operand's rows may be cut into panels of block_columns, each of which lies in one piece.
struct Panels {
    const float* data;
    int64_t stride;
    int64_t panel_step = block_columns;
};

// c = scale * a b, or c += that, where a is (m, k) and b is (k, n) words of T, and n is a multiple of vector_lanes.
struct TileMatmul {
    Rows c;
    AnyLayout a;
    Panels b;
    int64_t m, n, k;
    bool accumulate;
    float scale = 1;
    Lookahead* ahead = nullptr;  // what it can of this is fetched meanwhile

    template <class T>
    void run() const;
};

template <class T = float>
void tile_matmul(Rows c, AnyLayout a, Rows b, int64_t m, int64_t n, int64_t k, bool accumulate,
                 Lookahead* ahead = nullptr) {
    TileMatmul{c, a, {b.data, b.stride}, m, n, k, accumulate, 1, ahead}.run<T>();
}

}  // namespace titanite::cpu
