// What attention's forward and backward share on a CPU: how the work is cut, the mask, and the tiles in scratch.
//
// A task takes a few tiles of queries, of all the heads that share a key head, and goes through the keys a step at a
// time. So each step's keys are packed once for all those tiles, and scores exist only for one step and one tile. A
// head's rows lie too far apart for the processor to foresee, so each tile's matmuls fetch what comes next.
//
// Scores are kept transposed, a key to a row. A vector's lanes are then different queries, so the softmax's maximum
// and sum run down the rows and need no shuffles. Names that end in _t are transposed in that way.
//
// Every matmul takes words (see vector.h). Where those are pairs of bf16, p and ds are rounded to bf16 first, as they
// are on a GPU's tensor cores.
#pragma once

#include <atomic>
#include <limits>

#include "kernels/attention.h"
#include "kernels/cpu/math.h"
#include "kernels/cpu/pack.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/tile_matmul.h"

namespace titanite::cpu::attention {

constexpr int64_t tile = 64;      // queries
constexpr int64_t key_step = 96;  // keys: whole blocks of rows, and few enough for the second-level cache
constexpr float log2_e = 1.44269504F;

// A NaN in b wins.
inline Vector larger(Vector a, Vector b) { return a > b ? a : b; }

// 2^x for x up to about 0, within 2 units in the last place. It is exactly 0 below -127. This is math.h's fast_exp,
// shortened: the caller's multiplication by log2(e) is free, and the polynomial is fitted to |r| <= 1/2.
inline Vector fast_exp2(Vector x) {
    constexpr float shift = 12582912.0F + 127;  // leaves a float's exponent in the sum's lowest bits
    x = larger(Vector{} - 127, x);
    const Vector shifted = x + shift;
    const Vector r = x - (shifted - shift);
    Vector series = r * 1.32647273e-3F + 9.67151279e-3F;
    series = series * r + 5.55073374e-2F;
    series = series * r + 0.240222421F;
    series = series * r + 0.693146978F;
    return (series * r + 1) * std::bit_cast<Vector>(std::bit_cast<VectorBits>(shifted) << 23);
}

// Some consecutive rows of one head.
struct Span {
    int64_t first;
    int64_t count;
    int64_t column;

    int64_t lanes() const { return round_up(count, vector_lanes); }
};

// Some of one sequence's queries, of the heads that share one key head. Positions count from the sequence's start.
class Task {
public:
    // The later queries see more keys, so they have the first numbers. `tiles` says about how many a task has.
    static int64_t count(const AttentionForward& op, int64_t tiles) { return parts(op, tiles) * in_each_part(op); }
    static int64_t in_each_part(const AttentionForward& op) { return op.sequences.count() * op.key_heads(); }

    Task(const AttentionForward& op, int64_t tiles, int64_t number)
        : d(op.head_size()), sequences_(op.sequences), group_(op.heads() / op.key_heads()) {
        const int64_t sequence = number % in_each_part(op) / op.key_heads();
        key_head_ = number % op.key_heads();
        const int32_t* q = sequences_.query_offsets.data<int32_t>() + sequence;
        const int32_t* k = sequences_.key_offsets.data<int32_t>() + sequence;
        queries_ = {q[0], q[1] - q[0]};
        keys_ = {k[0], k[1] - k[0]};
        const int64_t part = parts(op, tiles) - 1 - number / in_each_part(op);
        mine_ = Extent{part, 1}.times(length(op, tiles)).within({0, queries_.count});
    }

    float scale() const { return 1 / std::sqrt(static_cast<float>(d)); }

    struct Tile {
        Span queries;
        int64_t head;
        int64_t position;
    };
    int64_t tiles() const { return group_ * divide_up(mine_.count, tile); }
    Tile tile_at(int64_t index) const {
        const int64_t head = key_head_ * group_ + index % group_, position = mine_.first + index / group_ * tile;
        return {{queries_.first + position, std::min(tile, mine_.end() - position), head * d}, head, position};
    }

    // The steps in which any of its queries sees a key, and each one's keys.
    int64_t first_step() const { return forgotten(mine_.first) / key_step; }
    int64_t end_step() const { return divide_up(visible(mine_.end() - 1), key_step); }
    Span keys_of(int64_t step) const {
        const int64_t start = step * key_step;
        return {keys_.first + start, std::min(key_step, visible(mine_.end() - 1) - start), key_head_ * d};
    }

    // How many of a step's keys a tile must score. It may be none.
    int64_t keys_for(const Tile& own, int64_t step) const {
        const int64_t start = step * key_step;
        if (forgotten(own.position) >= start + key_step) return 0;
        return std::clamp<int64_t>(visible(own.position + own.queries.count - 1) - start, 0, key_step);
    }

    // Hides from each query the keys after it, and those before its window. Rows up to a whole word are hidden too.
    template <class T>
    void mask(Rows scores_t, const Tile& own, int64_t step, int64_t keys) const {
        constexpr float hidden = -std::numeric_limits<float>::infinity();
        if (keys % per_word<T> != 0) std::fill_n(scores_t[keys], tile, hidden);
        if (!sequences_.causal) return;
        const int64_t first_blind = step * key_step + 1 - visible(own.position), window = sequences_.window;
        for (int64_t key = std::max<int64_t>(1 - first_blind, 0); key < keys; key++)
            std::fill_n(scores_t[key], std::min(first_blind + key, tile), hidden);
        for (int64_t key = 0; window > 0 && key < keys && first_blind + key + window < tile; key++)
            std::fill(scores_t[key] + std::max<int64_t>(first_blind + key + window, 0), scores_t[key] + tile, hidden);
    }

    const int64_t d;

private:
    static int64_t length(const AttentionForward& op, int64_t tiles) {
        return tile * divide_up(tiles, op.heads() / op.key_heads());
    }
    static int64_t parts(const AttentionForward& op, int64_t tiles) {
        return divide_up(op.sequences.longest, length(op, tiles));
    }

    // The query at `position` sees the keys from the first of these up to the second.
    int64_t forgotten(int64_t position) const {
        return sequences_.window > 0 ? std::max<int64_t>(visible(position) - sequences_.window, 0) : 0;
    }
    int64_t visible(int64_t position) const {
        return sequences_.causal ? position + 1 + keys_.count - queries_.count : keys_.count;
    }

    const Sequences& sequences_;
    int64_t group_;
    int64_t key_head_;
    Extent queries_;  // the sequence's rows
    Extent keys_;
    Extent mine_;
};

// Calls body(number) for each task, and starts them in order.
template <class Body>
void in_order(int64_t tasks, const Body& body) {
    std::atomic<int64_t> next = 0;
    parallel_for(tasks, [&](int64_t) { body(next++); });
}

// Cuts a thread's scratch into matrices, and moves a span's (count, d) numbers of type T between them and a tensor.
template <class T>
class Workspace {
public:
    // With room for so many matrices of a tile's queries, and for a few of a step's keys and scores.
    Workspace(int64_t head_size, int64_t matrices) : d(head_size), padded(round_up(d, vector_lanes)) {
        thread_local Scratch scratch;
        next_ = scratch.get((matrices * tile + 6 * key_step) * cache_friendly_stride(d) + 3 * key_step * tile);
    }
    Rows by_token(int64_t rows = tile) { return take(rows, cache_friendly_stride(d)); }
    Rows by_feature() { return take(padded, tile); }
    Rows scores() { return take(key_step, tile); }

    // As the left operand of a matmul over d, and their transpose as the right one.
    void pack_by_token(Rows to, const Tensor& x, Span span) const { pack_left(to, operand(x, span), span.count, d); }
    void pack_by_feature(Rows to, const Tensor& x, Span span) const {
        pack_right(to, operand(x, span).transpose(), d, span.count);
    }
    // As the right operand of a matmul over the tokens, whose transpose is also a left one.
    void pack_down(Rows to, const Tensor& x, Span span) const { pack_right(to, operand(x, span), span.count, d); }

    Region region(const Tensor& x, Span span) const { return operand(x, span).region(span.count, d); }

    // `spare` is by token, and is overwritten.
    void store_t(const Tensor& to, Span span, Rows from_t, Rows spare) const {
        pack_left(spare, Operand<float>{from_t.data, from_t.stride, true}, span.lanes(), d);
        for (int64_t i = 0; i < span.count; i++) convert(to.row<T>(span.first + i) + span.column, spare[i], d);
    }

    const int64_t d;
    const int64_t padded;

private:
    Rows take(int64_t rows, int64_t stride) { return {std::exchange(next_, next_ + rows * stride), stride}; }

    static Operand<T> operand(const Tensor& x, Span span) {
        return {x.row<T>(span.first) + span.column, x.stride(), false};
    }

    float* next_;
};

}  // namespace titanite::cpu::attention
