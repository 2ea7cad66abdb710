// The parts of a large matmul's operands that are in use at one time, in the form that TileMatmul reads.
#pragma once

#include "kernels/cpu/pack.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/tile_matmul.h"

namespace titanite::cpu {

// A slab of a, as rows of words. If it is not that already it is packed, a chunk at a time as it is first needed.
template <class T>
class Slab {
public:
    static constexpr int64_t chunk_strips = 16;  // so that a chunk has whole vectors of rows
    static constexpr int64_t chunk_rows = chunk_strips * block_rows;

    Slab(Operand<T> a, int64_t m, int64_t depth, Scratch& scratch) : a_(a), m_(m), depth_(depth) {
        const bool whole_words = sizeof(T) * per_word<T> == sizeof(float) && (depth | a.stride) % per_word<T> == 0;
        if (whole_words && !a.transposed) {
            words_ = {reinterpret_cast<const float*>(a.data), a.stride / per_word<T>, 1};
            ready_rows_ = m;
        } else {
            packed_.stride = cache_friendly_stride(words_for<T>(depth));
            packed_.data = scratch.get(round_up(m, vector_lanes) * packed_.stride);
            words_ = plain(packed_);
        }
    }

    // The first time round, the strips must be asked for in order.
    AnyLayout strip_at(int64_t row) {
        if (row == ready_rows_) {
            pack_left(packed_.at(row, 0), a_.at(row, 0), std::min(chunk_rows, m_ - row), depth_);
            ready_rows_ = std::min(m_, row + chunk_rows);
        }
        return words_.from_row(row);
    }

    // What to fetch during that strip: a part of the next chunk and of its packed place, or else the next strip.
    std::array<Region, 2> after(int64_t row) const {
        if (ready_rows_ == m_) return {words_of(row + block_rows < m_ ? row + block_rows : 0, block_rows)};
        const Region chunk = a_.at(ready_rows_, 0).region(std::min(chunk_rows, m_ - ready_rows_), depth_);
        const int64_t part = row / block_rows % chunk_strips;
        return {chunk.part(part, chunk_strips), words_of(ready_rows_, chunk_rows).part(part, chunk_strips)};
    }

private:
    Region words_of(int64_t row, int64_t rows) const {
        return Region::of(words_.from_row(row).data, words_.row_step, std::min(rows, m_ - row), words_for<T>(depth_));
    }

    Operand<T> a_;
    int64_t m_, depth_;
    int64_t ready_rows_ = 0;
    Rows packed_{};
    AnyLayout words_{};
};

// Some columns of a slab of b, packed as panels of block_columns, one after another.
template <class T>
class Band {
public:
    Band(Operand<T> b, int64_t depth, int64_t columns, Scratch& scratch)
        : words_(words_for<T>(depth)),
          panel_rows_(round_up(words_, vector_lanes) + 1),  // odd, to spread panels over the cache
          data_(scratch.get(panel_rows_ * round_up(columns, block_columns))) {
        const int64_t step = b.transposed ? depth : vector_lanes * per_word<T>;  // to read along the stored rows
        for (int64_t k = 0; k < depth; k += step) {
            for (int64_t j = 0; j < columns; j += block_columns) {
                pack_right(panel_at(j).at(k / per_word<T>, 0), b.at(k, j), std::min(step, depth - k),
                           std::min<int64_t>(block_columns, columns - j));
            }
        }
    }

    // sums (+)= scale * strip * (those of its columns, the first of which starts a panel)
    void multiply(Rows sums, AnyLayout strip, int64_t rows, Extent columns, bool accumulate, float scale,
                  Lookahead* ahead = nullptr) const {
        const Panels panels{panel_at(columns.first).data, block_columns, panel_rows_ * block_columns};
        const int64_t lanes = round_up(columns.count, vector_lanes);
        TileMatmul{sums, strip, panels, rows, lanes, words_, accumulate, scale, ahead}.run<T>();
    }

private:
    Rows panel_at(int64_t column) const { return {data_ + column * panel_rows_, block_columns}; }

    int64_t words_;
    int64_t panel_rows_;
    float* data_;
};

}  // namespace titanite::cpu
