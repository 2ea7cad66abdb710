#include "kernels/cpu/tile_matmul.h"

#include <algorithm>
#include <array>
#include <utility>

namespace titanite::cpu {
namespace {

// A round takes 48 cycles with AVX-512 and 24 with AVX2. A line in 24 is near the pace of one core's reading from
// memory.
constexpr int round_steps = 4;
constexpr int round_lines = vector_lanes / 8;

// Makes g++ keep x in a register and count it up as written. Left alone, it works out each address of an unrolled loop
// afresh, and on Intel's cores that arithmetic takes the multipliers' turns.
template <class X>
[[gnu::always_inline]] inline void pin(X& x) {
    asm volatile("" : "+r"(x));
}

// Each step loads `vectors` vectors of b and `rows` words of a, and makes rows * vectors multiply-adds of them.
template <class T, int rows, int vectors>
[[gnu::always_inline]] inline void block(const TileMatmul& op, int64_t row, int64_t column) {
    Vector sums[rows][vectors] = {};
    const float* left[rows];
    for (int i = 0; i < rows; i++) pin(left[i] = op.a.from_row(row + i).data);
    const float* right = op.b.data + column / block_columns * op.b.panel_step;
    const int64_t column_step = op.a.column_step, stride = op.b.stride;
    int64_t along = 0;
    const auto step = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 6
        for (int i = 0; i < rows; i++) {
            const auto word = load<float>(left[i] + along);
#pragma GCC unroll 4
            for (int j = 0; j < vectors; j++)
                sums[i][j] = multiply_add<T>(sums[i][j], word, load(right + j * vector_lanes));
        }
        pin(along += column_step);
        pin(right += stride);
    };
    for (int64_t k = op.k % round_steps; k > 0; k--) step();
    for (int64_t rounds = op.k / round_steps; rounds > 0;) {
        Lookahead::Run run = op.ahead != nullptr ? op.ahead->take(rounds, round_lines) : Lookahead::idle(rounds);
        rounds -= run.count;
        do {
#pragma GCC unroll 4
            for (int k = 0; k < round_steps; k++) {
                if (k * round_lines % round_steps == 0) run.fetch(k * round_lines / round_steps);
                step();
            }
        } while (run.advance());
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
