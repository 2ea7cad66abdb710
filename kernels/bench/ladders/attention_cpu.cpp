// Attention's forward pass on a CPU. For each head of each sequence:
//
//     s = q kᵀ / sqrt(d)        p = softmax(s)        out = p v        lse = log(sum(exp(s)))
//
// With n tokens that is n² d multiply-adds on n d numbers, so a good kernel is limited by arithmetic. Each rung removes
// something that keeps the arithmetic waiting.
#include <algorithm>

#include "kernels/bench/ladders/rungs.h"
#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"

namespace titanite::bench {
namespace {

template <class T>
struct Rows {
    T* operator[](int64_t row) const { return data + row * stride; }

    T* data;
    int64_t stride;
};

// One head of one sequence, whose queries and keys are counted from 0.
template <class T>
struct Head {
    Head(const AttentionForward& op, int64_t number) : d(op.head_size()), scale(1 / std::sqrt(static_cast<float>(d))) {
        const int64_t sequence = number / op.heads(), head = number % op.heads();
        const int64_t key_head = head / (op.heads() / op.key_heads());
        const int32_t* query_offsets = op.sequences.query_offsets.data<int32_t>() + sequence;
        const int32_t* key_offsets = op.sequences.key_offsets.data<int32_t>() + sequence;
        queries = query_offsets[1] - query_offsets[0];
        keys = key_offsets[1] - key_offsets[0];
        lead = op.sequences.causal ? keys - queries + 1 : keys;
        out = {op.out.row<T>(*query_offsets) + head * d, op.out.stride()};
        q = {op.q.row<T>(*query_offsets) + head * d, op.q.stride()};
        k = {op.k.row<T>(*key_offsets) + key_head * d, op.k.stride()};
        v = {op.v.row<T>(*key_offsets) + key_head * d, op.v.stride()};
        lse = {op.lse.row<float>(*query_offsets) + head, op.lse.stride()};
    }

    int64_t visible(int64_t query) const { return std::min(query + lead, keys); }  // how many keys it sees

    int64_t d;
    float scale;
    int64_t queries, keys, lead;
    Rows<T> out, q, k, v;
    Rows<float> lse;
};

// 1. stored. The formulas as they stand: one thread makes a head's whole matrix of scores, then its softmax, then the
// output. The largest score of a row is subtracted from all of them, so that exp cannot overflow.
// A score is a chain of d additions, each waiting for the one before, and each exp is a call.
template <class T>
void stored(const Head<T>& h) {
    std::vector<float> memory(h.queries * h.keys);
    const Rows<float> s{memory.data(), h.keys};
    for (int64_t i = 0; i < h.queries; i++) {
        for (int64_t j = 0; j < h.visible(i); j++) {
            float sum = 0;
            for (int64_t c = 0; c < h.d; c++) sum += widen(h.q[i][c]) * widen(h.k[j][c]);
            s[i][j] = sum * h.scale;
        }
    }
    for (int64_t i = 0; i < h.queries; i++) {
        const int64_t keys = h.visible(i);
        const float top = *std::max_element(s[i], s[i] + keys);
        float total = 0;
        for (int64_t j = 0; j < keys; j++) total += s[i][j] = std::exp(s[i][j] - top);
        for (int64_t j = 0; j < keys; j++) s[i][j] /= total;
        *h.lse[i] = top + std::log(total);
    }
    for (int64_t i = 0; i < h.queries; i++) {
        float mixed[widest_head] = {};
        for (int64_t j = 0; j < h.visible(i); j++) {
            for (int64_t c = 0; c < h.d; c++) mixed[c] += s[i][j] * widen(h.v[j][c]);
        }
        for (int64_t c = 0; c < h.d; c++) h.out[i][c] = narrow<T>(mixed[c]);
    }
}

// 2. vectors. The same three passes, with sums that keep sixteen running totals and an exp that has no branches, so
// that every loop works on whole vectors. The other cores are idle.
// 3. threads. Heads do not depend on each other, so each thread runs this on a head of its own. Each then holds n²
// scores, which is 4 GiB at 32,768 tokens.
template <class T>
void vectors(const Head<T>& h) {
    std::vector<float> memory(h.queries * h.keys);
    const Rows<float> s{memory.data(), h.keys};
    for (int64_t i = 0; i < h.queries; i++) {
        for (int64_t j = 0; j < h.visible(i); j++) s[i][j] = cpu::dot(h.q[i], h.k[j], h.d) * h.scale;
    }
    for (int64_t i = 0; i < h.queries; i++) {
        const int64_t keys = h.visible(i);
        float* row = s[i];
        float top = row[0];
#pragma omp simd reduction(max : top)
        for (int64_t j = 0; j < keys; j++) top = row[j] > top ? row[j] : top;
        for (int64_t j = 0; j < keys; j++) row[j] = cpu::fast_exp(row[j] - top);
        const float total = cpu::sum(keys, [=](int64_t j) { return row[j]; });
        for (int64_t j = 0; j < keys; j++) row[j] /= total;
        *h.lse[i] = top + std::log(total);
    }
    for (int64_t i = 0; i < h.queries; i++) {
        alignas(64) float mixed[widest_head] = {};
        for (int64_t j = 0; j < h.visible(i); j++) cpu::add_scaled(mixed, h.v[j], s[i][j], h.d);
        cpu::convert(h.out[i], mixed, h.d);
    }
}

constexpr int64_t tile = 64;

// One query's softmax, taken as its keys go by. It weighs them by exp(score - top), where top is the largest score so
// far. When that rises, all that has been summed is too large by one factor, and is shrunk to match.
struct OnlineSoftmax {
    // Turns a tile's scores into weights, of which all but the first `visible` are 0.
    void weigh(float* scores, int64_t visible, float* mixed) {
        std::fill(scores + std::clamp<int64_t>(visible, 0, tile), scores + tile, -INFINITY);
        float new_top = top;
#pragma omp simd reduction(max : new_top)
        for (int64_t j = 0; j < tile; j++) new_top = scores[j] > new_top ? scores[j] : new_top;
        for (int64_t j = 0; j < tile; j++) scores[j] = cpu::fast_exp(scores[j] - new_top);
        const float shrink = cpu::fast_exp(top - new_top);
        for (int64_t c = 0; c < widest_head; c++) mixed[c] *= shrink;
        total = total * shrink + cpu::sum(tile, [=](int64_t j) { return scores[j]; });
        top = new_top;
    }

    template <class T>
    void finish(const Head<T>& h, int64_t query, const float* mixed) const {
        for (int64_t c = 0; c < h.d; c++) h.out[query][c] = narrow<T>(mixed[c] / total);
        *h.lse[query] = top + std::log(total);
    }

    float top = -INFINITY;
    float total = 0;
};

// 4. online. With that softmax only 64 scores exist at a time, however long the sequence. This saves memory and not
// time, since every query still reads all of k and v, which do not fit in the nearest caches.
template <class T>
void online(const Head<T>& h) {
    for (int64_t i = 0; i < h.queries; i++) {
        OnlineSoftmax softmax;
        alignas(64) float s[tile], mixed[widest_head] = {};
        for (int64_t key = 0; key < h.visible(i); key += tile) {
            const int64_t keys = std::min(tile, h.visible(i) - key);
            for (int64_t j = 0; j < keys; j++) s[j] = cpu::dot(h.q[i], h.k[key + j], h.d) * h.scale;
            softmax.weigh(s, keys, mixed);
            for (int64_t j = 0; j < keys; j++) cpu::add_scaled(mixed, h.v[key + j], s[j], h.d);
        }
        softmax.finish(h, i, mixed);
    }
}

// 5. tiles. A tile of keys is copied once, as floats that lie together, and serves 64 queries from the cache. This is
// flash attention. But each multiply-add still needs a load, and each score ends by adding up a vector's lanes.
template <class T>
void tiles(const Head<T>& h) {
    for (int64_t query = 0; query < h.queries; query += tile) {
        const int64_t queries = std::min(tile, h.queries - query);
        OnlineSoftmax softmax[tile];
        alignas(64) float q[tile][widest_head], k[tile][widest_head], v[tile][widest_head];
        alignas(64) float s[tile][tile], mixed[tile][widest_head] = {};
        for (int64_t i = 0; i < queries; i++) cpu::convert(q[i], h.q[query + i], h.d);
        for (int64_t key = 0; key < h.visible(query + queries - 1); key += tile) {
            const int64_t keys = std::min(tile, h.keys - key);
            for (int64_t j = 0; j < keys; j++) {
                cpu::convert(k[j], h.k[key + j], h.d);
                cpu::convert(v[j], h.v[key + j], h.d);
            }
            for (int64_t i = 0; i < queries; i++) {
                for (int64_t j = 0; j < keys; j++) s[i][j] = cpu::dot(q[i], k[j], h.d) * h.scale;
            }
            for (int64_t i = 0; i < queries; i++) softmax[i].weigh(s[i], h.visible(query + i) - key, mixed[i]);
            for (int64_t i = 0; i < queries; i++) {
                for (int64_t j = 0; j < keys; j++) cpu::add_scaled(mixed[i], v[j], s[i][j], h.d);
            }
        }
        for (int64_t i = 0; i < queries; i++) softmax[i].finish(h, query + i, mixed[i]);
    }
}

// c += a b, for a tile's rows. Four rows by two vectors of c stay in registers down the whole depth, so six loads feed
// eight multiply-adds, none of which waits for another.
void add_matmul(Rows<float> c, Rows<float> a, Rows<float> b, int64_t columns, int64_t depth) {
    constexpr int lanes = __BIGGEST_ALIGNMENT__ / sizeof(float);  // of the processor's widest vector
    using Vector [[gnu::vector_size(lanes * sizeof(float)), gnu::may_alias]] = float;
    for (int64_t column = 0; column < columns; column += 2 * lanes) {
        for (int64_t row = 0; row < tile; row += 4) {
            Vector sums[4][2] = {};
            for (int64_t step = 0; step < depth; step++) {
                for (int i = 0; i < 4; i++) {
                    for (int j = 0; j < 2; j++)
                        sums[i][j] += a[row + i][step] * reinterpret_cast<const Vector*>(b[step] + column)[j];
                }
            }
            for (int i = 0; i < 4; i++) {
                for (int j = 0; j < 2; j++) reinterpret_cast<Vector*>(c[row + i] + column)[j] += sums[i][j];
            }
        }
    }
}

// 6. registers. A tile's scores and its output are two matmuls. With k transposed, a vector's lanes are
// different keys, and need no adding up. What is left is to transpose every tile, and the softmax's work on each row.
template <class T>
void registers(const Head<T>& h) {
    for (int64_t query = 0; query < h.queries; query += tile) {
        const int64_t queries = std::min(tile, h.queries - query);
        OnlineSoftmax softmax[tile];
        alignas(64) float q[tile][widest_head] = {}, k_t[widest_head][tile] = {}, v[tile][widest_head] = {};
        alignas(64) float mixed[tile][widest_head] = {};
        for (int64_t i = 0; i < queries; i++) cpu::add_scaled(q[i], h.q[query + i], h.scale, h.d);
        for (int64_t key = 0; key < h.visible(query + queries - 1); key += tile) {
            const int64_t keys = std::min(tile, h.keys - key);
            for (int64_t j = 0; j < keys; j++) {
                for (int64_t c = 0; c < h.d; c++) k_t[c][j] = widen(h.k[key + j][c]);
                cpu::convert(v[j], h.v[key + j], h.d);
            }
            alignas(64) float s[tile][tile] = {};
            add_matmul({*s, tile}, {*q, widest_head}, {*k_t, tile}, keys, h.d);
            for (int64_t i = 0; i < queries; i++) softmax[i].weigh(s[i], h.visible(query + i) - key, mixed[i]);
            add_matmul({*mixed, widest_head}, {*s, tile}, {*v, widest_head}, h.d, keys);
        }
        for (int64_t i = 0; i < queries; i++) softmax[i].finish(h, query + i, mixed[i]);
    }
}

// 7. product, in kernels/cpu/attention.cpp. It transposes the scores instead of k. A vector's lanes are then different
// queries, so the softmax needs no sums across lanes either. It also keeps more sums in registers, and multiplies bf16
// two at a time where the processor can.

template <auto in_fp32, auto in_bf16>
void run_head(const AttentionForward& op, int64_t number) {
    op.q.dtype() == DType::bf16 ? in_bf16(Head<Bf16>(op, number)) : in_fp32(Head<float>(op, number));
}

template <auto in_fp32, auto in_bf16>
void in_turn(const AttentionForward& op) {
    for (int64_t number = 0; number < op.sequences.count() * op.heads(); number++)
        run_head<in_fp32, in_bf16>(op, number);
}

template <auto in_fp32, auto in_bf16>
void in_parallel(const AttentionForward& op) {
    cpu::parallel_for(op.sequences.count() * op.heads(),
                      [&](int64_t number) { run_head<in_fp32, in_bf16>(op, number); });
}

}  // namespace

Rungs<AttentionForward> attention_cpu_rungs() {
    return {{"stored", "the formulas, with all scores in memory", in_turn<stored<float>, stored<Bf16>>},
            {"vectors", "sums and exp on whole vectors", in_turn<vectors<float>, vectors<Bf16>>},
            {"threads", "threads share out the heads", in_parallel<vectors<float>, vectors<Bf16>>},
            {"online", "the softmax is taken as the keys go by", in_parallel<online<float>, online<Bf16>>},
            {"tiles", "64 queries share a tile of keys in the cache", in_parallel<tiles<float>, tiles<Bf16>>},
            {"registers", "matmuls, with their sums in registers", in_parallel<registers<float>, registers<Bf16>>},
            {"product", "transposed scores, so that a lane is a query"}};
}

}  // namespace titanite::bench
