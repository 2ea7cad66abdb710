// Flash attention: scores exist only as a tile of 64 keys by 64 queries, in cache. Multiply-adds are the limit.
//
// The tile is kept transposed, a key to a row. A vector's lanes are then different queries, so the softmax's maximum
// and sum run down the rows and need no shuffles. Names that end in _t are transposed in that way.
//
// A product of two inputs, as q kᵀ is, takes them as words (see vector.h), which doubles its speed in bf16. The other
// matmuls are in fp32, so p is never rounded.
#include "kernels/attention.h"

#include <limits>

#include "kernels/cpu/math.h"
#include "kernels/cpu/pack.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/tile_matmul.h"

namespace titanite {
namespace {

using cpu::Rows;
using cpu::Vector;
using cpu::vector_lanes;

constexpr int64_t tile = 64;
constexpr int64_t forward_task_queries = 4 * tile;  // enough to pay for copying the keys
constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

// Some consecutive rows of one head.
struct Span {
    int64_t first;
    int64_t count;
    int64_t column;

    Span tile_at(int64_t start) const { return {first + start, std::min(tile, count - start), column}; }
    int64_t lanes() const { return round_up(count, vector_lanes); }
};

// One sequence, seen by one query head.
struct Head {
    Head(const AttentionForward& op, int64_t sequence, int64_t head)
        : index(head), d(op.head_size()), causal(op.sequences.causal), window(op.sequences.window) {
        const int32_t* q = op.sequences.query_offsets.data<int32_t>() + sequence;
        const int32_t* k = op.sequences.key_offsets.data<int32_t>() + sequence;
        queries = {q[0], q[1] - q[0], head * d};
        keys = {k[0], k[1] - k[0], head / (op.heads() / op.key_heads()) * d};
    }

    float scale() const { return 1 / std::sqrt(static_cast<float>(d)); }

    // The query at `position` in the sequence sees the keys from the first of these up to the second.
    int64_t forgotten(int64_t position) const {
        return window > 0 ? std::max<int64_t>(visible(position) - window, 0) : 0;
    }
    int64_t visible(int64_t position) const { return causal ? position + 1 + keys.count - queries.count : keys.count; }

    // Hides from each query of a tile the keys after it, and those before its window.
    void mask(Rows scores_t, int64_t key_start, int64_t key_count, int64_t query_start) const {
        for (int64_t key = 0; key < key_count && causal; key++) {
            const int64_t blind = key_start + key + 1 - visible(query_start);
            if (blind > 0) std::fill_n(scores_t[key], std::min(blind, tile), minus_infinity);
            const int64_t past = std::max<int64_t>(blind + window, 0);
            if (window > 0 && past < tile) std::fill(scores_t[key] + past, scores_t[key] + tile, minus_infinity);
        }
    }

    int64_t index;
    int64_t d;
    bool causal;
    int64_t window;
    Span queries;
    Span keys;
};

// Cuts a thread's scratch into matrices. A copy cuts on from where the original stood.
class Workspace {
public:
    // With room for a few tiles, and for `key_rows` rows more.
    Workspace(int64_t head_size, int64_t key_rows) : d(head_size), padded(round_up(d, vector_lanes)) {
        thread_local cpu::Scratch scratch;
        next_ = scratch.get((12 * tile + key_rows) * cpu::cache_friendly_stride(d) + 2 * tile * tile);
    }
    Rows by_token(int64_t rows = tile) { return take(round_up(rows, vector_lanes), cpu::cache_friendly_stride(d)); }
    Rows by_feature() { return take(padded, tile); }
    Rows scores() { return take(tile, tile); }

    // A span's (count, d) numbers in fp32, or as the left operand of a matmul over d, or their transpose as the right.
    template <class T>
    Rows floats(const Tensor& x, Span span) {
        const Rows rows = by_token(span.count);
        const cpu::Operand<T> from = operand<T>(x, span);
        for (int64_t i = 0; i < span.count; i++) {
            cpu::prefetch(from.at(i + 8, 0).data, d);  // a head's rows lie too far apart for the processor to foresee
            cpu::convert(rows[i], from.at(i, 0).data, d);
            std::fill(rows[i] + d, rows[i] + padded, 0.0F);
        }
        return rows;
    }
    template <class T>
    Rows words(const Tensor& x, Span span) {
        const Rows rows = by_token(span.count);
        pack_left(rows, operand<T>(x, span), span.count, d);
        return rows;
    }
    template <class T>
    Rows words_t(const Tensor& x, Span span) {
        const Rows rows = by_feature();
        pack_right(rows, operand<T>(x, span).transpose(), d, span.count);
        return rows;
    }

    template <class T>
    void store(const Tensor& to, Span span, Rows from) const {
        T* target = to.row<T>(span.first) + span.column;
        for (int64_t i = 0; i < span.count; i++) cpu::convert(target + i * to.stride(), from[i], d);
    }
    template <class T>
    void store_t(const Tensor& to, Span span, Rows from_t) {
        const Rows rows = by_token();
        pack_left(rows, cpu::Operand<float>{from_t.data, from_t.stride, true}, span.lanes(), d);
        store<T>(to, span, rows);
    }

    const int64_t d;
    const int64_t padded;

private:
    Rows take(int64_t rows, int64_t stride) { return {std::exchange(next_, next_ + rows * stride), stride}; }

    template <class T>
    static cpu::Operand<T> operand(const Tensor& x, Span span) {
        return {x.row<T>(span.first) + span.column, x.stride(), false};
    }

    float* next_;
};

Vector exp_of(Vector x) { return cpu::fast_exp<Vector, cpu::VectorBits>(x); }

// The running softmax of a tile of queries. Each new tile of scores may raise a query's maximum; what was summed
// under the old maximum then shrinks by exp(old - new).
struct RunningSoftmax {
    // Not from -inf, since a window can hide all of the first tile from a query.
    RunningSoftmax() { std::fill_n(tops, tile, std::numeric_limits<float>::lowest()); }

    // Turns the scores of one vector of queries into exp(scale * score - top), and rescales their output so far.
    void add(int64_t query, Rows scores_t, int64_t keys, float scale, Rows out_t, int64_t d) {
        const Vector old_top = cpu::load(tops + query);
        Vector top = old_top;
        for (int64_t key = 0; key < keys; key++) {
            const Vector score = scale * cpu::load(scores_t[key] + query);
            top = score > top ? score : top;
        }
        const Vector shrink = exp_of(old_top - top);
        Vector total = shrink * cpu::load(totals + query);
        for (int64_t key = 0; key < keys; key++) {
            const Vector p = exp_of(scale * cpu::load(scores_t[key] + query) - top);
            cpu::store(scores_t[key] + query, p);
            total += p;
        }
        for (int64_t j = 0; j < d; j++) cpu::store(out_t[j] + query, shrink * cpu::load(out_t[j] + query));
        cpu::store(tops + query, top);
        cpu::store(totals + query, total);
    }

    alignas(64) float tops[tile];         // m in the FlashAttention papers
    alignas(64) float totals[tile] = {};  // ℓ
};

// One tile of queries against all the keys that it sees. k_words and v start at `first_key`.
template <class T>
void forward_tile(const AttentionForward& op, const Head& head, int64_t query_start, Workspace space, Rows k_words,
                  Rows v, int64_t first_key) {
    const int64_t d = head.d;
    const Span queries = head.queries.tile_at(query_start);
    const int64_t lanes = queries.lanes();
    const Rows q_t = space.words_t<T>(op.q, queries), out_t = space.by_feature(), p_t = space.scores();
    std::fill_n(out_t.data, d * tile, 0.0F);

    RunningSoftmax softmax;
    const int64_t seen = head.visible(query_start + queries.count - 1);
    for (int64_t start = head.forgotten(query_start); start < seen; start += tile) {
        const int64_t keys = std::min(tile, seen - start);
        cpu::tile_matmul<T>(p_t, plain(k_words).from_row(start - first_key), q_t, keys, lanes, cpu::words_for<T>(d),
                            false);
        head.mask(p_t, start, keys, query_start);
        for (int64_t i = 0; i < lanes; i += vector_lanes) softmax.add(i, p_t, keys, head.scale(), out_t, d);
        tile_matmul(out_t, transposed(v.at(start - first_key, 0)), p_t, d, lanes, keys, true);
    }

    for (int64_t i = 0; i < lanes; i += vector_lanes) {
        const Vector total = cpu::load(softmax.totals + i);
        for (int64_t j = 0; j < d; j++) cpu::store(out_t[j] + i, cpu::load(out_t[j] + i) / total);
    }
    space.store_t<T>(op.out, queries, out_t);
    for (int64_t i = 0; i < queries.count; i++)
        op.lse.row<float>(queries.first + i)[head.index] = softmax.tops[i] + std::log(softmax.totals[i]);
}

// One key head of one sequence, and the sums of its gradients.
struct KeyHead {
    Rows k, k_words, v_words, dk, dv;
};

// Writes dq for one tile of queries, and adds its part to the sequence's dk and dv.
template <class T>
void backward_tile(const AttentionBackward& op, const Head& head, int64_t query_start, Workspace space,
                   const KeyHead& all) {
    const int64_t d = head.d;
    const Span queries = head.queries.tile_at(query_start);
    const int64_t lanes = queries.lanes();
    const float scale = head.scale();
    const Rows q = space.floats<T>(op.forward.q, queries), q_t = space.words_t<T>(op.forward.q, queries);
    const Rows dout = space.floats<T>(op.dout, queries), dout_t = space.words_t<T>(op.dout, queries);
    const Rows dq_t = space.by_feature(), p_t = space.scores(), ds_t = space.scores();

    alignas(64) float lse[tile] = {};
    alignas(64) float expected_dp[tile] = {};  // rowsum(dout * out), the papers' D
    const Rows out = space.floats<T>(op.forward.out, queries);
    for (int64_t i = 0; i < queries.count; i++) {
        lse[i] = op.forward.lse.row<float>(queries.first + i)[head.index];
        expected_dp[i] = cpu::dot(dout[i], out[i], d);
    }

    const int64_t seen = head.visible(query_start + queries.count - 1);
    const int64_t first_key = head.forgotten(query_start);
    for (int64_t start = first_key; start < seen; start += tile) {
        const int64_t keys = std::min(tile, seen - start);
        const int64_t words = cpu::words_for<T>(d);
        cpu::tile_matmul<T>(p_t, plain(all.k_words).from_row(start), q_t, keys, lanes, words, false);
        cpu::tile_matmul<T>(ds_t, plain(all.v_words).from_row(start), dout_t, keys, lanes, words, false);
        head.mask(p_t, start, keys, query_start);
        for (int64_t key = 0; key < keys; key++) {
            for (int64_t i = 0; i < lanes; i += vector_lanes) {
                const Vector p = exp_of(scale * cpu::load(p_t[key] + i) - cpu::load(lse + i));
                cpu::store(p_t[key] + i, p);
                cpu::store(ds_t[key] + i, scale * p * (cpu::load(ds_t[key] + i) - cpu::load(expected_dp + i)));
            }
        }
        tile_matmul(all.dv.at(start, 0), plain(p_t), dout, keys, space.padded, queries.count, true);
        tile_matmul(all.dk.at(start, 0), plain(ds_t), q, keys, space.padded, queries.count, true);
        tile_matmul(dq_t, transposed(all.k.at(start, 0)), ds_t, d, lanes, keys, start > first_key);
    }
    space.store_t<T>(op.dq, queries, dq_t);
}

}  // namespace

// A thread takes a few tiles of queries, of all the heads that share a key head. Later ones see more keys, so they
// start first.
void AttentionForward::cpu() const {
    const int64_t group = heads() / key_heads();
    const int64_t parts = divide_up(sequences.longest, forward_task_queries);
    const int64_t tasks_per_part = sequences.count() * key_heads();
    with_float_type(q.dtype(), [&]<class T>(T) {
        cpu::parallel_for(parts * tasks_per_part, [&](int64_t task) {
            const int64_t sequence = task % tasks_per_part / key_heads();
            const int64_t first_head = task % key_heads() * group;
            const Head any(*this, sequence, first_head);
            const int64_t first = (parts - 1 - task / tasks_per_part) * forward_task_queries;
            const int64_t end = std::min(any.queries.count, first + forward_task_queries);
            if (first >= end) return;

            const int64_t first_key = any.forgotten(first);
            const Span keys{any.keys.first + first_key, any.visible(end - 1) - first_key, any.keys.column};
            Workspace space(any.d, 2 * keys.count);
            const Rows k_words = space.words<T>(k, keys), values = space.floats<T>(v, keys);
            for (int64_t index = first_head; index < first_head + group; index++) {
                for (int64_t start = first; start < end; start += tile)
                    forward_tile<T>(*this, Head(*this, sequence, index), start, space, k_words, values, first_key);
            }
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
            Workspace space(forward.head_size(), 5 * keys.count);
            const Rows k = space.floats<T>(forward.k, keys);
            const KeyHead all{k, cpu::per_word<T> == 1 ? k : space.words<T>(forward.k, keys),
                              space.words<T>(forward.v, keys), space.by_token(keys.count), space.by_token(keys.count)};
            for (const Rows sums : {all.dk, all.dv}) std::fill(sums[0], sums[keys.count], 0.0F);
            for (int64_t index = first_head; index < first_head + group; index++) {
                const Head head(forward, sequence, index);
                for (int64_t start = 0; start < head.queries.count; start += tile)
                    backward_tile<T>(*this, head, start, space, all);
            }
            space.store<T>(dk, keys, all.dk);
            space.store<T>(dv, keys, all.dv);
        });
    });
}

}  // namespace titanite
