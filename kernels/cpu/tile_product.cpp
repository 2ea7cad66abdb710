#include "kernels/cpu/tile_product.h"

#include <algorithm>
#include <array>
#include <utility>

namespace titanite::cpu {
namespace {

using Vector [[gnu::vector_size(vector_lanes * sizeof(float)), gnu::may_alias]] = float;

// A block of sums fills most of the vector registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
constexpr int block_rows = 6;
constexpr int block_vectors = vector_lanes / 4;

// Each step loads `vectors` vectors of b and `rows` numbers of a, and makes rows * vectors multiply-adds of them.
template <int rows, int vectors>
void block(Rows c, AnyLayout a, Rows b, int64_t k, bool accumulate) {
    Vector sums[rows][vectors] = {};
    for (int64_t step = 0; step < k; step++) {
        const auto* right = reinterpret_cast<const Vector*>(b[step]);
#pragma GCC unroll 6
        for (int i = 0; i < rows; i++) {
            const float left = a.data[i * a.row_step + step * a.column_step];
#pragma GCC unroll 4
            for (int j = 0; j < vectors; j++) sums[i][j] += left * right[j];
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++) {
        auto* out = reinterpret_cast<Vector*>(c[i]);
#pragma GCC unroll 4
        for (int j = 0; j < vectors; j++) out[j] = accumulate ? out[j] + sums[i][j] : sums[i][j];
    }
}

// Every size of block, for the edges.
template <int... index>
constexpr auto all_blocks(std::integer_sequence<int, index...>) {
    return std::array{block<index / block_vectors + 1, index % block_vectors + 1>...};
}
constexpr auto blocks = all_blocks(std::make_integer_sequence<int, block_rows * block_vectors>());

}  // namespace

void tile_product(Rows c, AnyLayout a, Rows b, int64_t m, int64_t n, int64_t k, bool accumulate) {
    for (int64_t j = 0; j < n; j += block_vectors * vector_lanes) {
        const int64_t vectors = std::min<int64_t>(block_vectors, (n - j) / vector_lanes);
        for (int64_t i = 0; i < m; i += block_rows) {
            const int64_t rows = std::min<int64_t>(block_rows, m - i);
            blocks[(rows - 1) * block_vectors + vectors - 1]({c[i] + j, c.stride},
                                                             {a.data + i * a.row_step, a.row_step, a.column_step},
                                                             {b.data + j, b.stride}, k, accumulate);
        }
    }
}

}  // namespace titanite::cpu
