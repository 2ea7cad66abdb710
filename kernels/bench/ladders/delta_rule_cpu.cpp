// The gated delta rule's forward pass on a CPU, from its definition to matmuls. kernels/delta_rule.h has both forms:
//
//     S = exp(g) S        u = β (v - k S)        S += kᵀ u        out = q S / sqrt(dk)
//
// Each rung also keeps the state that enters every 64 tokens, as the backward pass needs.
#include "kernels/bench/ladders/rungs.h"
#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"

namespace titanite::bench {
namespace {

// One value head of one sequence.
template <class T>
struct Walk {
    Walk(const DeltaRuleForward& rule, int64_t number)
        : op(rule),
          sequence(number / op.in.value_heads()),
          head(number % op.in.value_heads()),
          start(op.in.offsets.data<int32_t>()[sequence]),
          end(op.in.offsets.data<int32_t>()[sequence + 1]),
          dk(op.in.key_size()),
          dv(op.in.value_size()),
          key_column(head / (op.in.value_heads() / op.in.key_heads) * dk),
          state(dk * dv) {}

    const T* q(int64_t t) const { return op.in.q.row<T>(t) + key_column; }
    const T* k(int64_t t) const { return op.in.k.row<T>(t) + key_column; }
    const T* v(int64_t t) const { return op.in.v.row<T>(t) + head * dv; }
    T* out(int64_t t) const { return op.out.row<T>(t) + head * dv; }
    float g(int64_t t) const { return op.in.gates.row<float>(t)[head]; }
    float beta(int64_t t) const { return std::exp(op.in.gates.row<float>(t)[op.in.value_heads() + head]); }
    float* row(int64_t i) { return &state[i * dv]; }

    void keep_state(int64_t t) {
        if ((t - start) % delta_chunk != 0) return;
        const int64_t slot = start / delta_chunk + sequence + (t - start) / delta_chunk;
        for (int64_t i = 0; i < dk; i++)
            cpu::convert(op.states.row<T>(slot * op.in.state_rows() + head * dk + i), row(i), dv);
    }

    const DeltaRuleForward& op;
    const int64_t sequence, head, start, end, dk, dv, key_column;
    std::vector<float> state;
};

// 1. tokens. The four formulas as they stand. k S and q S are sums down the state's columns, so each addition waits for
// the one before, and each load is from another cache line.
template <class T>
void tokens(Walk<T> walk) {
    std::vector<float> u(walk.dv);
    for (int64_t t = walk.start; t < walk.end; t++) {
        walk.keep_state(t);
        const auto read = [&](const T* key, int64_t j) {
            float sum = 0;
            for (int64_t i = 0; i < walk.dk; i++) sum += widen(key[i]) * walk.row(i)[j];
            return sum;
        };
        const float decay = std::exp(walk.g(t)), beta = walk.beta(t);
        for (float& s : walk.state) s *= decay;
        for (int64_t j = 0; j < walk.dv; j++) u[j] = beta * (widen(walk.v(t)[j]) - read(walk.k(t), j));
        for (int64_t i = 0; i < walk.dk; i++) cpu::add_scaled(walk.row(i), u.data(), widen(walk.k(t)[i]), walk.dv);
        for (int64_t j = 0; j < walk.dv; j++) walk.out(t)[j] = narrow<T>(walk.op.in.scale() * read(walk.q(t), j));
    }
}

// 2. vectors. The state's columns never meet, so they are a vector's lanes, and two passes over its rows do all four
// formulas. But the state outgrows the first cache, and each element that is fetched serves only one or two
// multiply-adds.
template <class T>
void vectors(Walk<T> walk) {
    const int64_t dv = walk.dv;
    std::vector<float> read(dv), correction(dv);
    float *sums = read.data(), *u = correction.data();
    for (int64_t t = walk.start; t < walk.end; t++) {
        walk.keep_state(t);
        const T *q = walk.q(t), *k = walk.k(t), *v = walk.v(t);
        const float decay = std::exp(walk.g(t)), beta = walk.beta(t), scale = walk.op.in.scale();
        std::fill_n(sums, dv, 0.0F);
        for (int64_t i = 0; i < walk.dk; i++) cpu::add_scaled(sums, walk.row(i), widen(k[i]), dv);
        for (int64_t j = 0; j < dv; j++) u[j] = beta * (widen(v[j]) - decay * std::exchange(sums[j], 0));
        for (int64_t i = 0; i < walk.dk; i++) {
            float* row = walk.row(i);
            const float key = widen(k[i]), query = scale * widen(q[i]);
#pragma omp simd
            for (int64_t j = 0; j < dv; j++) {
                row[j] = decay * row[j] + key * u[j];
                sums[j] += query * row[j];
            }
        }
        cpu::convert(walk.out(t), sums, dv);
    }
}

// 3. threads. The same, with threads sharing out the heads and the sequences.

// 4. chunks. The state changes only once in 64 tokens. A token reads the state as it entered the chunk, and adds what
// the chunk's earlier tokens wrote: the triangular system, solved a row at a time. That is half as much arithmetic
// again, and by itself no gain. But no token's read of the state now waits for another's.
template <class T>
void chunks(Walk<T> walk) {
    const int64_t dk = walk.dk, dv = walk.dv;
    std::vector<float> u(delta_chunk * dv), sums(dv), c(delta_chunk);
    for (int64_t first = walk.start; first < walk.end; first += delta_chunk) {
        walk.keep_state(first);
        const int64_t n = std::min<int64_t>(delta_chunk, walk.end - first);
        double total = 0;
        for (int64_t t = 0; t < n; t++) c[t] = static_cast<float>(total += walk.g(first + t));
        // sums = key (e[t] S + D[t, s] k[s]ᵀ u[s] for each s below `written`)
        const auto read = [&](const T* key, int64_t t, int64_t written) {
            std::fill(sums.begin(), sums.end(), 0.0F);
            const float e = cpu::fast_exp(c[t]);
            for (int64_t i = 0; i < dk; i++) cpu::add_scaled(sums.data(), walk.row(i), e * widen(key[i]), dv);
            for (int64_t s = 0; s < written; s++)
                cpu::add_scaled(sums.data(), &u[s * dv],
                                cpu::fast_exp(c[t] - c[s]) * cpu::dot(key, walk.k(first + s), dk), dv);
        };
        const float scale = walk.op.in.scale();
        for (int64_t t = 0; t < n; t++) {
            const T* v = walk.v(first + t);
            T* out = walk.out(first + t);
            const float beta = walk.beta(first + t);
            read(walk.k(first + t), t, t);
            for (int64_t j = 0; j < dv; j++) u[t * dv + j] = beta * (widen(v[j]) - sums[j]);
            read(walk.q(first + t), t, t + 1);
            for (int64_t j = 0; j < dv; j++) out[j] = narrow<T>(scale * sums[j]);
        }
        const float kept = cpu::fast_exp(c[n - 1]);
        for (float& s : walk.state) s *= kept;
        for (int64_t t = 0; t < n; t++) {
            const T* k = walk.k(first + t);
            const float f = cpu::fast_exp(c[n - 1] - c[t]);
            for (int64_t i = 0; i < dk; i++) cpu::add_scaled(walk.row(i), &u[t * dv], f * widen(k[i]), dv);
        }
    }
}

// 5. product, in kernels/cpu/delta_rule.cpp. So a chunk's reads are one matmul, with its sums in registers, and its
// writes another.

template <auto in_fp32, auto in_bf16, bool threads>
void for_each_walk(const DeltaRuleForward& op) {
    const auto walk = [&](int64_t number) {
        op.out.dtype() == DType::bf16 ? in_bf16({op, number}) : in_fp32({op, number});
    };
    const int64_t count = op.in.sequences() * op.in.value_heads();
    if (threads) return cpu::parallel_for(count, walk);
    for (int64_t number = 0; number < count; number++) walk(number);
}

}  // namespace

Rungs<DeltaRuleForward> delta_rule_cpu_rungs() {
    return {{"tokens", "the formulas, token by token", for_each_walk<tokens<float>, tokens<Bf16>, false>},
            {"vectors", "the state's columns are lanes", for_each_walk<vectors<float>, vectors<Bf16>, false>},
            {"threads", "threads share out the heads", for_each_walk<vectors<float>, vectors<Bf16>, true>},
            {"chunks", "the state changes once in 64 tokens", for_each_walk<chunks<float>, chunks<Bf16>, true>},
            {"product", "a chunk's reads and writes are matmuls"}};
}

}  // namespace titanite::bench
