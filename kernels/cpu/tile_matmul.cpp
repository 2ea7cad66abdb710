#include "kernels/cpu/tile_matmul.h"

#include <algorithm>
#include <array>
#include <utility>

namespace titanite::cpu {
namespace {

// A line is fetched in about 24 cycles, which is near the pace of one core's reading from memory.
constexpr int64_t steps_a_line = 32 / vector_lanes;

// Each step loads `vectors` vectors of b and `rows` words of a, and makes rows * vectors multiply-adds of them.
template <class T, int rows, int vectors>
[[gnu::always_inline]] inline void block(const TileMatmul& op, int64_t row, int64_t column) {
    Vector sums[rows][vectors] = {};
    const float* left = op.a.from_row(row).data;
    const float* right = op.b.data + column / block_columns * op.b.panel_step;
    const int64_t row_step = op.a.row_step, column_step = op.a.column_step, stride = op.b.stride;
    for (int64_t k = op.k; k > 0;) {
        int64_t steps = op.ahead != nullptr && op.ahead->fetch_line() ? std::min(k, steps_a_line) : k;
        k -= steps;
        do {
#pragma GCC unroll 6
            for (int i = 0; i < rows; i++) {
                const auto word = load<float>(left + i * row_step);
#pragma GCC unroll 4
                for (int j = 0; j < vectors; j++)
                    sums[i][j] = multiply_add<T>(sums[i][j], word, load(right + j * vector_lanes));
            }
            left += column_step;
            right += stride;
        } while (--steps > 0);
    }
    float* out = op.c[row] + column;
    const bool accumulate = op.accumulate;  // copies, since for all that the compiler knows a store might change op
    const float scale = op.scale;
    const int64_t out_stride = op.c.stride;
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++, out += out_stride) {
#pragma GCC unroll 4
        for (int j = 0; j < vectors; j++) {
            float* to = out + j * vector_lanes;
            store(to, accumulate ? load(to) + scale * sums[i][j] : scale * sums[i][j]);
        }
    }
}

// A part of c that blocks of one size fill. With no call between them, one block's loads overlap the last one's
// stores.
template <class T, int rows, int vectors>
void blocks(const TileMatmul& op, Extent down, Extent across) {
    for (int64_t j = across.first; j < across.end(); j += block_columns) {
        for (int64_t i = down.first; i < down.end(); i += rows) block<T, rows, vectors>(op, i, j);
    }
}

// Every size of block, for the edges.
template <class T, int... index>
constexpr auto all_sizes(std::integer_sequence<int, index...>) {
    return std::array{blocks<T, index / block_vectors + 1, index % block_vectors + 1>...};
}

}  // namespace

// The rows are shared evenly, since a block of one or two has too few sums to keep the multipliers busy.
template <class T>
void TileMatmul::run() const {
    static constexpr auto sizes = all_sizes<T>(std::make_integer_sequence<int, block_rows * block_vectors>());
    if (m == 0) return;
    const int64_t strips = divide_up(m, block_rows), rows = m / strips, taller = m % strips * (rows + 1);
    const auto fill = [&](Extent across, int64_t vectors) {
        if (across.count == 0) return;
        if (taller > 0) sizes[rows * block_vectors + vectors - 1](*this, {0, taller}, across);
        sizes[(rows - 1) * block_vectors + vectors - 1](*this, {taller, m - taller}, across);
    };
    const int64_t rest = n % block_columns;
    fill({0, n - rest}, block_vectors);
    fill({n - rest, rest}, rest / vector_lanes);
}

template void TileMatmul::run<float>() const;
template void TileMatmul::run<Bf16>() const;

}  // namespace titanite::cpu
