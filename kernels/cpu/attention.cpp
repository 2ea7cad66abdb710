// Flash attention: scores exist only as a tile of 64 keys by 64 queries, in cache. Multiply-adds are the limit.
//
// The tile is kept transposed, a key to a row. A vector's lanes are then different queries, so the softmax's maximum
// and sum run down the rows and need no shuffles. Names that end in _t are transposed in that way.
#include "kernels/attention.h"

#include <limits>

#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/tile_product.h"

namespace titanite {
namespace {

using cpu::Rows;

constexpr int64_t tile = 64;
constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

// Some consecutive rows of one head.
struct Span {
    int64_t first;
    int64_t count;
    int64_t column;

    Span tile_at(int64_t start) const { return {first + start, std::min(tile, count - start), column}; }
    int64_t lanes() const { return round_up(count, cpu::vector_lanes); }
};

// One sequence, seen by one query head.
struct Head {
    Head(const AttentionForward& op, int64_t sequence, int64_t head)
        : index(head), d(op.head_size()), causal(op.sequences.causal) {
        const int32_t* q = op.sequences.query_offsets.data<int32_t>() + sequence;
        const int32_t* k = op.sequences.key_offsets.data<int32_t>() + sequence;
        queries = {q[0], q[1] - q[0], head * d};
        keys = {k[0], k[1] - k[0], head / (op.heads() / op.key_heads()) * d};
    }

    float scale() const { return 1 / std::sqrt(static_cast<float>(d)); }

    // How many keys the query at `position` in the sequence sees.
    int64_t visible(int64_t position) const { return causal ? position + 1 + keys.count - queries.count : keys.count; }

    // Hides from each query of a tile the keys after it.
    void mask(Rows scores_t, int64_t key_start, int64_t key_count, int64_t query_start) const {
        for (int64_t key = 0; key < key_count && causal; key++) {
            const int64_t blind = key_start + key + 1 - visible(query_start);
            if (blind > 0) std::fill_n(scores_t[key], std::min(blind, tile), minus_infinity);
        }
    }

    int64_t index;
    int64_t d;
    bool causal;
    Span queries;
    Span keys;
};

// Cuts a thread's scratch into matrices.
class Workspace {
public:
    Workspace(int64_t head_size, int64_t gradient_rows) : d(head_size), padded(round_up(d, cpu::vector_lanes)) {
        thread_local cpu::Scratch scratch;
        next_ = scratch.get(7 * tile * padded + 2 * tile * tile + 2 * gradient_rows * padded);
    }
    Rows by_token(int64_t rows = tile) { return take(rows, padded); }
    Rows by_feature() { return take(d, tile); }
    Rows scores() { return take(tile, tile); }

    const int64_t d;
    const int64_t padded;

private:
    Rows take(int64_t rows, int64_t stride) { return {std::exchange(next_, next_ + rows * stride), stride}; }

    float* next_;
};

template <class T>
void load(Rows to, const Tensor& from, Span span, int64_t d) {
    const T* source = from.row<T>(span.first) + span.column;
    for (int64_t i = 0; i < span.count; i++) {
        cpu::convert(to[i], source + i * from.stride(), d);
        std::fill(to[i] + d, to[i] + to.stride, 0.0F);
    }
}

template <class T>
void store(const Tensor& to, Span span, Rows from, int64_t d) {
    T* target = to.row<T>(span.first) + span.column;
    for (int64_t i = 0; i < span.count; i++) cpu::convert(target + i * to.stride(), from[i], d);
}

// to = scale * fromᵀ, where `from` is (rows, columns). Spare lanes are cleared.
void transpose(Rows to, Rows from, int64_t rows, int64_t columns, float scale) {
    for (int64_t j = 0; j < columns; j++) {
        for (int64_t i = 0; i < rows; i++) to[j][i] = scale * from[i][j];
        std::fill(to[j] + rows, to[j] + round_up(rows, cpu::vector_lanes), 0.0F);
    }
}

// The running softmax of a tile of queries. Each new tile of scores may raise a query's maximum; what was summed
// under the old maximum then shrinks by exp(old - new).
struct RunningSoftmax {
    RunningSoftmax() { std::fill_n(top, tile, minus_infinity); }

    // Turns scores into exp(score - top), and rescales the output so far.
    void add(Rows scores_t, int64_t keys, Rows out_t, int64_t d, int64_t lanes) {
        alignas(64) float shrink[tile];
        std::copy_n(top, lanes, shrink);
        for (int64_t key = 0; key < keys; key++) {
#pragma omp simd
            for (int64_t i = 0; i < lanes; i++) top[i] = scores_t[key][i] > top[i] ? scores_t[key][i] : top[i];
        }
#pragma omp simd
        for (int64_t i = 0; i < lanes; i++) {
            shrink[i] = cpu::fast_exp(shrink[i] - top[i]);
            total[i] *= shrink[i];
        }
        for (int64_t key = 0; key < keys; key++) {
#pragma omp simd
            for (int64_t i = 0; i < lanes; i++) {
                scores_t[key][i] = cpu::fast_exp(scores_t[key][i] - top[i]);
                total[i] += scores_t[key][i];
            }
        }
        for (int64_t j = 0; j < d; j++) {
#pragma omp simd
            for (int64_t i = 0; i < lanes; i++) out_t[j][i] *= shrink[i];
        }
    }

    alignas(64) float top[tile];
    alignas(64) float total[tile] = {};
};

// One tile of queries against all the keys that it sees.
template <class T>
void forward_tile(const AttentionForward& op, const Head& head, int64_t query_start) {
    const int64_t d = head.d;
    Workspace space(d, 0);
    const Rows rows = space.by_token(), q_t = space.by_feature(), out_t = space.by_feature(), p_t = space.scores();
    const Span queries = head.queries.tile_at(query_start);
    const int64_t lanes = queries.lanes();
    load<T>(rows, op.q, queries, d);
    transpose(q_t, rows, queries.count, d, head.scale());
    std::fill_n(out_t.data, d * tile, 0.0F);

    RunningSoftmax softmax;
    for (int64_t key_start = 0; key_start < head.visible(query_start + queries.count - 1); key_start += tile) {
        const Span keys = head.keys.tile_at(key_start);
        load<T>(rows, op.k, keys, d);
        tile_product(p_t, plain(rows), q_t, keys.count, lanes, d, false);
        head.mask(p_t, key_start, keys.count, query_start);
        softmax.add(p_t, keys.count, out_t, d, lanes);
        load<T>(rows, op.v, keys, d);
        tile_product(out_t, transposed(rows), p_t, d, lanes, keys.count, true);
    }

    for (int64_t j = 0; j < d; j++) {
#pragma omp simd
        for (int64_t i = 0; i < lanes; i++) out_t[j][i] /= softmax.total[i];
    }
    transpose(rows, out_t, d, queries.count, 1);
    store<T>(op.out, queries, rows, d);
    for (int64_t i = 0; i < queries.count; i++) {
        op.lse.row<float>(queries.first + i)[head.index] = softmax.top[i] + std::log(softmax.total[i]);
    }
}

// Writes dq for one tile of queries, and adds its part to the sequence's dk and dv.
template <class T>
void backward_tile(const AttentionBackward& op, const Head& head, int64_t query_start, Workspace space, Rows dk,
                   Rows dv) {
    const int64_t d = head.d;
    const Rows q = space.by_token(), dout = space.by_token(), k = space.by_token(), v = space.by_token();
    const Rows q_t = space.by_feature(), dout_t = space.by_feature(), dq_t = space.by_feature();
    const Rows p_t = space.scores(), ds_t = space.scores();
    const Span queries = head.queries.tile_at(query_start);
    const int64_t lanes = queries.lanes();
    const float scale = head.scale();
    load<T>(q, op.forward.q, queries, d);
    load<T>(dout, op.dout, queries, d);
    transpose(q_t, q, queries.count, d, scale);
    transpose(dout_t, dout, queries.count, d, 1);

    alignas(64) float lse[tile] = {};
    alignas(64) float expected[tile] = {};  // rowsum(dout * out)
    for (int64_t i = 0; i < queries.count; i++) {
        lse[i] = op.forward.lse.row<float>(queries.first + i)[head.index];
        expected[i] = cpu::dot(dout[i], op.forward.out.row<T>(queries.first + i) + queries.column, d);
    }

    for (int64_t key_start = 0; key_start < head.visible(query_start + queries.count - 1); key_start += tile) {
        const Span keys = head.keys.tile_at(key_start);
        load<T>(k, op.forward.k, keys, d);
        load<T>(v, op.forward.v, keys, d);
        tile_product(p_t, plain(k), q_t, keys.count, lanes, d, false);
        tile_product(ds_t, plain(v), dout_t, keys.count, lanes, d, false);
        head.mask(p_t, key_start, keys.count, query_start);
        for (int64_t key = 0; key < keys.count; key++) {
#pragma omp simd
            for (int64_t i = 0; i < lanes; i++) {
                p_t[key][i] = cpu::fast_exp(p_t[key][i] - lse[i]);
                ds_t[key][i] = scale * p_t[key][i] * (ds_t[key][i] - expected[i]);
            }
        }
        tile_product({dv[key_start], dv.stride}, plain(p_t), dout, keys.count, space.padded, queries.count, true);
        tile_product({dk[key_start], dk.stride}, plain(ds_t), q, keys.count, space.padded, queries.count, true);
        tile_product(dq_t, transposed(k), ds_t, d, lanes, keys.count, key_start > 0);
    }
    transpose(q, dq_t, d, queries.count, 1);
    store<T>(op.dq, queries, q, d);
}

}  // namespace

// A thread takes one tile of queries of one head. Later tiles see more keys, so they start first.
void AttentionForward::cpu() const {
    const int64_t tiles = divide_up(sequences.longest, tile);
    with_float_type(q.dtype(), [&]<class T>(T) {
        cpu::parallel_for(sequences.count() * heads() * tiles, [&](int64_t task) {
            const Head head(*this, task / tiles / heads(), task / tiles % heads());
            const int64_t query_start = (tiles - 1 - task % tiles) * tile;
            if (query_start < head.queries.count) forward_tile<T>(*this, head, query_start);
        });
    });
}

// A thread takes one key head of one sequence with all its query heads, so no two threads add to the same number.
void AttentionBackward::cpu() const {
    const int64_t key_heads = forward.key_heads();
    const int64_t group = forward.heads() / key_heads;
    with_float_type(dq.dtype(), [&]<class T>(T) {
        cpu::parallel_for(forward.sequences.count() * key_heads, [&](int64_t task) {
            const int64_t sequence = task / key_heads;
            const int64_t first_head = task % key_heads * group;
            const Span keys = Head(forward, sequence, first_head).keys;
            Workspace space(forward.head_size(), keys.count);
            const Rows dk_sums = space.by_token(keys.count), dv_sums = space.by_token(keys.count);
            std::fill_n(dk_sums.data, keys.count * space.padded, 0.0F);
            std::fill_n(dv_sums.data, keys.count * space.padded, 0.0F);
            for (int64_t index = first_head; index < first_head + group; index++) {
                const Head head(forward, sequence, index);
                for (int64_t start = 0; start < head.queries.count; start += tile)
                    backward_tile<T>(*this, head, start, space, dk_sums, dv_sums);
            }
            store<T>(dk, keys, dk_sums, space.d);
            store<T>(dv, keys, dv_sums, space.d);
        });
    });
}

}  // namespace titanite
