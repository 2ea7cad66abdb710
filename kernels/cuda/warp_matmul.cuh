// One warp's matmuls, from tiles in shared memory into sums in its registers.
//
// In bf16 these run on the tensor cores, whose instruction decides which lane holds which sum (see ptx.cuh). In fp32
// they are plain multiply-adds into the same places, so a kernel is written once for both. Registers cannot be indexed
// at run time, hence all the unrolling.
#pragma once

#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/tile.cuh"
#include "kernels/matmul.h"

namespace titanite::cuda {

// Where one of a lane's sums lies: in the warp's matrix, and among the lane's own rows and columns.
struct Spot {
    int row;
    int column;
    int own_row;
    int own_column;
};

// A matrix spread over a warp. A lane holds every eighth row, and of those two neighbouring columns in every eight. So
// a row is shared by a team of four lanes.
template <int rows, int columns>
struct Sums {
    static constexpr int own_rows = rows / 8;
    static constexpr int own_columns = columns / 4;
    static constexpr int lanes_in_row = 4;

    __device__ static int row(int own) { return 8 * own + lane() / 4; }
    __device__ static int column(int own) { return own / 2 * 8 + lane() % 4 * 2 + own % 2; }

    __device__ float& own(int r, int c) { return values[r / 2][c / 2][r % 2 * 2 + c % 2]; }

    // Calls body(sum, spot).
    template <class Body>
    __device__ __forceinline__ void for_each(const Body& body) {
#pragma unroll
        for (int r = 0; r < own_rows; r++) {
#pragma unroll
            for (int c = 0; c < own_columns; c++) body(own(r, c), Spot{row(r), column(c), r, c});
        }
    }

    __device__ __forceinline__ void read(const Window<float>& from) {
        for_each([&](float& sum, Spot at) { sum = from.has(at.row, at.column) ? *from.at(at.row, at.column) : 0; });
    }

    template <class T>
    __device__ __forceinline__ void write(const Window<T>& to) {
        const bool in_pairs = to.is_aligned(2 * sizeof(T)) && to.columns % 2 == 0;
        if (in_pairs) {
            for_each([&](float sum, Spot at) {
                if (at.own_column % 2 == 0 && to.has(at.row, at.column))
                    store(to.at(at.row, at.column), Vec<2>{{sum, own(at.own_row, at.own_column | 1)}});
            });
        } else {
            for_each([&](float sum, Spot at) {
                if (to.has(at.row, at.column)) store(to.at(at.row, at.column), Vec<1>{{sum}});
            });
        }
    }

    float values[rows / 16][columns / 8][4] = {};
};

// One side of a matmul: part of a tile, from line `first` of the result's rows (for a) or columns (for b). The depth
// runs along the tile's rows, or with `depth_down` down its columns.
template <bool depth_down, class Tile>
struct Operand {
    __device__ auto at(int line, int k) const {
        return depth_down ? tile.at(k, first + line) : tile.at(first + line, k);
    }

    // 16 lines by 16 of depth, as four 8 x 8 matrices. The tensor cores want a's with the lines changing first, and b's
    // with the depth changing first. Each lane points at one row, as stored, of one of the four.
    __device__ void load(uint32_t (&fragment)[4], int line, int k, bool lines_first) const {
        const int fast = lane() / 8 % 2 * 8;
        const int slow = lane() / 16 * 8;
        line += lines_first ? fast : slow;
        k += lines_first ? slow : fast;
        if constexpr (depth_down) {
            load_matrices_transposed(fragment, at(line, k + lane() % 8));
        } else {
            load_matrices(fragment, at(line + lane() % 8, k));
        }
    }

    const Tile& tile;
    int first;
};

// sums += a b over 16 of the depth, with a already in registers. Each piece of b is loaded once and used for all rows.
template <int rows, int columns, class B>
__device__ __forceinline__ void tensor_core_step(Sums<rows, columns>& sums, const uint32_t (&a)[rows / 16][4],
                                                 const B& b, int k) {
#pragma unroll
    for (int j = 0; j < columns / 8; j += 2) {
        uint32_t piece[4];
        b.load(piece, 8 * j, k, false);
#pragma unroll
        for (int i = 0; i < rows / 16; i++) {
            mma(sums.values[i][j], a[i], piece[0], piece[1]);
            mma(sums.values[i][j + 1], a[i], piece[2], piece[3]);
        }
    }
}

// Likewise over 1 of the depth, in fp32. `a` has a value for each of the lane's rows.
template <int rows, int columns, class B>
__device__ __forceinline__ void plain_step(Sums<rows, columns>& sums, const float (&a)[rows / 8], const B& b, int k) {
    float values[columns / 4];
#pragma unroll
    for (int c = 0; c < sums.own_columns; c++) values[c] = *b.at(sums.column(c), k);
    sums.for_each([&](float& sum, Spot at) { sum += a[at.own_row] * values[at.own_column]; });
}

// sums += the product of two tiles. The warp's part starts at (row, column) of the whole result.
template <MatmulForm form, int rows, int columns, class T, int a_rows, int a_columns, class BTile>
__device__ __forceinline__ void multiply(Sums<rows, columns>& sums, const Tile<T, a_rows, a_columns>& a_tile,
                                         const BTile& b_tile, int row, int column = 0) {
    // NOLINTNEXTLINE(bugprone-branch-clone): a tile can be square
    constexpr int depth = form == MatmulForm::at_b ? a_rows : a_columns;
    const Operand<form == MatmulForm::at_b, Tile<T, a_rows, a_columns>> a{a_tile, row};
    const Operand<form != MatmulForm::a_bt, BTile> b{b_tile, column};
    if constexpr (std::is_same_v<T, Bf16>) {
#pragma unroll
        for (int k = 0; k < depth; k += 16) {
            uint32_t pieces[rows / 16][4];
#pragma unroll
            for (int i = 0; i < rows / 16; i++) a.load(pieces[i], 16 * i, k, true);
            tensor_core_step(sums, pieces, b, k);
        }
    } else {
#pragma unroll 2
        for (int k = 0; k < depth; k++) {
            float values[rows / 8];
#pragma unroll
            for (int r = 0; r < rows / 8; r++) values[r] = *a.at(sums.row(r), k);
            plain_step(sums, values, b, k);
        }
    }
}

// sums += a b, where a is itself the result of a matmul and never leaves the registers. Or likewise a bᵀ.
template <MatmulForm form = MatmulForm::a_b, int rows, int columns, int depth, class T, int b_rows, int b_columns>
__device__ __forceinline__ void multiply(Sums<rows, columns>& sums, Sums<rows, depth>& a,
                                         const Tile<T, b_rows, b_columns>& b_tile, int column = 0) {
    const Operand<form == MatmulForm::a_b, Tile<T, b_rows, b_columns>> b{b_tile, column};
    if constexpr (std::is_same_v<T, Bf16>) {
        // The tensor cores want each element of a in the very lane where they left it as a sum.
#pragma unroll
        for (int k = 0; k < depth; k += 16) {
            uint32_t pieces[rows / 16][4];
#pragma unroll
            for (int i = 0; i < rows / 16 * 4; i++) {
                const int r = i / 4 * 2 + i % 2;
                const int c = k / 4 + i % 4 / 2 * 2;
                pieces[i / 4][i % 4] = pack_bf16(a.own(r, c), a.own(r, c + 1));
            }
            tensor_core_step(sums, pieces, b, k);
        }
    } else {
        // Here each lane needs the whole of its rows, so the four that share them take turns to hand theirs round.
#pragma unroll 1
        for (int turn = 0; turn < a.lanes_in_row; turn++) {
#pragma unroll
            for (int c = 0; c < a.own_columns; c++) {
                float values[rows / 8];
#pragma unroll
                for (int r = 0; r < rows / 8; r++)
                    values[r] = __shfl_sync(all_lanes, a.own(r, c), lane() / 4 * 4 + turn);
                plain_step(sums, values, b, c / 2 * 8 + turn * 2 + c % 2);
            }
        }
    }
}

}  // namespace titanite::cuda
