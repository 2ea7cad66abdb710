// Bags of a table's rows, as in PyTorch's EmbeddingBag: pooling them, and updating only the rows that they name.
//
// B bags hold N look-ups between them. Bag b has those from offsets[b] up to offsets[b + 1]. A table is always fp32.
//
// A row reaches the loss through every bag that holds it, with slope 1, so its gradient is the sum of those bags' dy.
// Sorting the look-ups by row brings each row's together. One thread or team then adds them up, in a fixed order and
// without atomics, and uses the sum at once. So no gradient of the table's size exists.
#pragma once

#include <bit>

#include "kernels/op.h"

namespace titanite {

// Rows are counted in 64 bits, so a list of N is an (N, 2) tensor of int32.
constexpr int64_t row_number_words = 2;

inline int64_t* row_numbers(const Tensor& list) {
    EXPECT(list.columns() == row_number_words && list.contiguous() && list.offset() % sizeof(int64_t) == 0);
    return reinterpret_cast<int64_t*>(list.data<int32_t>());
}

// out[b] = the sum of table[rows[i]] over the look-ups i of bag b. Repeats count, and an empty bag gives zeros.
struct PoolRows {
    Tensor out;       // (B, W)
    Tensor table;     // (R, W)
    Tensor rows;      // row numbers
    Tensor offsets;   // (B + 1) int32
    int64_t lookups;  // that these bags hold; only for counting

    OpInfo describe() const {
        EXPECT(out.has_shape(offsets.size() - 1, table.columns()) && table.dtype() == DType::fp32);
        return OpInfo{"pool_rows", reads(table, rows, offsets), writes(out), lookups * table.columns()}.leaving(
            bytes_beyond(table, lookups) + bytes_beyond(rows, lookups));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// Lists the look-ups in order of row, and those of one row in order of bag. It is a radix sort, from the lowest digit.
struct SortByRow {
    Tensor sorted;       // N row numbers
    Tensor bags;         // (N) int32: the bag of each of those
    Tensor rows;         // N row numbers
    Tensor offsets;      // (B + 1) int32, from 0 to N
    int64_t table_rows;  // R

    static constexpr int gpu_digit_bits = 8;
    static constexpr int64_t gpu_tile = 1024;  // look-ups that one warp moves

    int bits() const { return std::bit_width(static_cast<uint64_t>(std::max<int64_t>(table_rows - 1, 1))); }
    int gpu_passes() const { return static_cast<int>(divide_up(bits(), gpu_digit_bits)); }
    int64_t gpu_scratch_words() const {
        return 3 * bags.size() + ((divide_up(bags.size(), gpu_tile) + 1) << gpu_digit_bits);
    }

    OpInfo describe() const {
        EXPECT(sorted.like(rows) && bags.size() == rows.rows() && bags.size() <= INT32_MAX - gpu_tile);
        OpInfo info{"sort_by_row", reads(rows, offsets), writes(sorted, bags), 0};
        info.gpu_scratch_bytes = 4 * gpu_scratch_words();
        info.gpu_launches = 1 + 3 * gpu_passes();
        return info;
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// A table's gradient, not yet added up: g[r] = the sum of dy[bags[i]] over all i with sorted[i] = r.
struct RowGradients {
    Tensor sorted;  // from SortByRow, as is the next
    Tensor bags;
    Tensor dy;  // (B, W)

    // On a GPU, each window of so many look-ups that are all of one row is added up beforehand.
    static constexpr int64_t gpu_window = 128;

    int64_t size() const { return bags.size(); }

    // For the operations below. Each look-up reads a row of dy.
    OpInfo completing(OpInfo info, int gpu_launches) const {
        EXPECT(sorted.rows() == size());
        info.flops += size() * dy.columns();
        info.gpu_scratch_bytes = 4 * (size() / gpu_window) * dy.columns();
        info.gpu_launches = gpu_launches;
        return info;
    }
};

// squares[i] = the sum of the squares of g[sorted[i]] at a row's first look-up, and 0 at its others
// total = the sum of those
struct SquareRowGradients {
    Tensor squares;  // (N) fp32
    Tensor total;    // (1) fp32
    RowGradients g;

    OpInfo describe() const {
        EXPECT(squares.size() == g.size() && total.size() == 1);
        return g.completing({"square_row_gradients", reads(g.sorted, g.bags, g.dy), writes(squares, total), 0}, 4);
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// dtable[r] += g[r]. This is for a small table of which several ranks have a copy, and must add up their gradients.
struct AddRowGradients {
    Tensor dtable;  // (R, W) fp32
    RowGradients g;

    OpInfo describe() const {
        EXPECT(dtable.columns() == g.dy.columns());
        return g.completing({"add_row_gradients", reads(dtable, g.sorted, g.bags, g.dy), writes(dtable), 0}, 2)
            .leaving(2 * bytes_beyond(dtable, g.size()));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// For each row that was looked up, with g = clip * its gradient:
//     sums += g²        table -= lr * g / (sqrt(sums) + eps)
// Row-wise Adagrad has one sum for a whole row, which takes the mean of g². If clip is NaN, nothing is changed.
struct SparseAdagrad {
    Tensor table;  // (R, W)
    Tensor sums;   // (R, W) fp32, or row-wise (R)
    RowGradients g;
    Tensor squares;     // only if row-wise: from SquareRowGradients, and summed over the ranks that share the columns
    int64_t row_width;  // the columns of all those ranks
    Tensor clip;        // (1) fp32, from ClipFactor
    float lr;
    float eps;

    OpInfo describe() const {
        EXPECT(table.columns() == g.dy.columns() && sums.has_shape(table.rows(), squares ? 1 : table.columns()));
        EXPECT(!squares || squares.size() == g.size());
        return g
            .completing({"sparse_adagrad", reads(table, sums, g.sorted, g.bags, g.dy, squares, clip),
                         writes(table, sums), 4 * g.size() * table.columns()},
                        2)
            .leaving(2 * (bytes_beyond(table, g.size()) + bytes_beyond(sums, g.size())));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
