// One query would fill one lane of a tile, and not pay for packing the keys. So here a vector's lanes are features, and
// keys and values are read where they lie. Memory bandwidth is the limit.
#include "kernels/cpu/attention_one_query.h"

#include <algorithm>

#include "kernels/cpu/math.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/vector.h"

namespace titanite::cpu {
namespace {

// Turns scores into exp(score - top), and returns their sum.
float exponentiate_scores(float* scores, int64_t count, float top) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) scores[i] = fast_exp(scores[i] - top);
    return sum(count, [=](int64_t i) { return scores[i]; });
}

template <class T>
void attend(const AttentionForward& op, int64_t query, Extent keys, int64_t key_head) {
    const int64_t d = op.head_size(), group = op.heads() / op.key_heads();
    const float scale = 1 / std::sqrt(static_cast<float>(d));
    thread_local Scratch scratch;
    const Rows q{scratch.get((2 * group + 1) * d + group * keys.count), d};
    const Rows out = q.at(group, 0), scores{q[2 * group + 1], keys.count};
    float* const row = q[2 * group];  // a key or a value, in fp32
    const auto load_row = [&](const Tensor& x, int64_t key) {
        const T* from = x.row<T>(keys.first + key) + key_head * d;
        prefetch(from + 8 * x.stride(), d);  // a head's rows lie too far apart for the processor to foresee
        convert(row, from, d);
    };

    convert(q.data, op.q.row<T>(query) + key_head * group * d, group * d);
    for (int64_t key = 0; key < keys.count; key++) {
        load_row(op.k, key);
        for (int64_t head = 0; head < group; head++) scores[head][key] = scale * dot(q[head], row, d);
    }
    for (int64_t head = 0; head < group; head++) {
        const float top = *std::max_element(scores[head], scores[head] + keys.count);
        const float total = exponentiate_scores(scores[head], keys.count, top);
        op.lse.row<float>(query)[key_head * group + head] = top + std::log(total);
        for (int64_t key = 0; key < keys.count; key++) scores[head][key] /= total;
    }
    std::fill_n(out.data, group * d, 0.0F);
    for (int64_t key = 0; key < keys.count; key++) {
        load_row(op.v, key);
        for (int64_t head = 0; head < group; head++) add_scaled(out[head], row, scores[head][key], d);
    }
    convert(op.out.row<T>(query) + key_head * group * d, out.data, group * d);
}

}  // namespace

bool attend_one_query(const AttentionForward& op, int64_t pair) {
    const Sequences& sequences = op.sequences;
    const int32_t* q = sequences.query_offsets.data<int32_t>() + pair / op.key_heads();
    const int32_t* k = sequences.key_offsets.data<int32_t>() + pair / op.key_heads();
    if (q[1] - q[0] != 1 || k[1] - k[0] <= 1) return false;
    const int64_t seen = sequences.window > 0 ? std::min<int64_t>(sequences.window, k[1] - k[0]) : k[1] - k[0];
    with_float_type(op.q.dtype(), [&]<class T>(T) { attend<T>(op, q[0], {k[1] - seen, seen}, pair % op.key_heads()); });
    return true;
}

}  // namespace titanite::cpu
