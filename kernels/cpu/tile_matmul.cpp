#include "kernels/cpu/tile_matmul.h"

#include <algorithm>
#include <array>
#include <utility>

namespace titanite::cpu {
namespace {

// Each step loads `vectors` vectors of b and `rows` words of a, and makes rows * vectors multiply-adds of them.
template <class T, int rows, int vectors>
void block(Rows c, const AnyLayout& a, Rows b, int64_t k, bool accumulate) {
    Vector sums[rows][vectors] = {};
    const float* column = a.data;
    const float* right = b.data;
    const int64_t row_step = a.row_step, column_step = a.column_step;
    for (int64_t step = 0; step < k; step++, column += column_step, right += b.stride) {
#pragma GCC unroll 6
        for (int i = 0; i < rows; i++) {
            const auto left = load<float>(column + i * row_step);
#pragma GCC unroll 4
            for (int j = 0; j < vectors; j++)
                sums[i][j] = multiply_add<T>(sums[i][j], left, load(right + j * vector_lanes));
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++) {
#pragma GCC unroll 4
        for (int j = 0; j < vectors; j++) {
            float* out = c[i] + j * vector_lanes;
            store(out, accumulate ? load(out) + sums[i][j] : sums[i][j]);
        }
    }
}

// Every size of block, for the edges.
template <class T, int... index>
constexpr auto all_blocks(std::integer_sequence<int, index...>) {
    return std::array{block<T, index / block_vectors + 1, index % block_vectors + 1>...};
}

}  // namespace

template <class T>
void tile_matmul(Rows c, AnyLayout a, Rows b, int64_t m, int64_t n, int64_t k, bool accumulate) {
    static constexpr auto blocks = all_blocks<T>(std::make_integer_sequence<int, block_rows * block_vectors>());
    for (int64_t j = 0; j < n; j += block_columns) {
        const int64_t vectors = std::min<int64_t>(block_vectors, (n - j) / vector_lanes);
        for (int64_t i = 0; i < m; i += block_rows) {
            const int64_t rows = std::min<int64_t>(block_rows, m - i);
            blocks[(rows - 1) * block_vectors + vectors - 1](c.at(i, j), a.from_row(i), b.at(0, j), k, accumulate);
        }
    }
}

template void tile_matmul<float>(Rows, AnyLayout, Rows, int64_t, int64_t, int64_t, bool);
template void tile_matmul<Bf16>(Rows, AnyLayout, Rows, int64_t, int64_t, int64_t, bool);

}  // namespace titanite::cpu
