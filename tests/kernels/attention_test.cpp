// Tiled attention, forward and backward, against its definition, one query at a time.
#include "kernels/attention.h"

#include "tests/support/tensors.h"

namespace titanite::test {
namespace {

struct Shape {
    int64_t heads, key_heads, d;
    std::vector<int32_t> query_offsets, key_offsets;
    bool causal;
    int64_t window = 0;
};

struct PlainAttention {
    // One query of one head, at `query` in q, against the keys that start at `keys` in k.
    void attend(int64_t query, const std::vector<int64_t>& keys, int64_t d) {
        const double scale = 1 / std::sqrt(d);
        std::vector<double> p(keys.size()), dp(keys.size());
        double total = 0, expected = 0;
        for (size_t j = 0; j < keys.size(); j++) {
            for (int64_t i = 0; i < d; i++) {
                p[j] += scale * q[query + i] * k[keys[j] + i];
                dp[j] += static_cast<double>(dout[query + i]) * v[keys[j] + i];
            }
            total += p[j] = std::exp(p[j]);
        }
        for (size_t j = 0; j < keys.size(); j++) expected += (p[j] /= total) * dp[j];
        for (size_t j = 0; j < keys.size(); j++) {
            const double ds = scale * p[j] * (dp[j] - expected);
            for (int64_t i = 0; i < d; i++) {
                out[query + i] += p[j] * v[keys[j] + i];
                dv[keys[j] + i] += p[j] * dout[query + i];
                dq[query + i] += ds * k[keys[j] + i];
                dk[keys[j] + i] += ds * q[query + i];
            }
        }
    }

    void compute(const Shape& shape) {
        out = dq = std::vector<double>(q.size());
        dk = dv = std::vector<double>(k.size());
        for (size_t s = 0; s + 1 < shape.query_offsets.size(); s++) {
            for (int64_t t = shape.query_offsets[s]; t < shape.query_offsets[s + 1]; t++) {
                const int64_t end = shape.key_offsets[s + 1] - (shape.causal ? shape.query_offsets[s + 1] - 1 - t : 0);
                for (int64_t head = 0; head < shape.heads; head++) {
                    std::vector<int64_t> keys;
                    for (int64_t key = shape.key_offsets[s]; key < end; key++) {
                        if (shape.window > 0 && key < end - shape.window) continue;
                        keys.push_back((key * shape.key_heads + head * shape.key_heads / shape.heads) * shape.d);
                    }
                    attend((t * shape.heads + head) * shape.d, keys, shape.d);
                }
            }
        }
    }

    std::vector<float> q, k, v, dout;
    std::vector<double> out, dq, dk, dv;
};

}  // namespace

TEST_CASE_FIXTURE(KernelTest, "attention: packed, grouped, bidirectional, windowed and cached, in both types") {
    const std::vector<Shape> shapes{
        {4, 2, 16, {0, 1, 65, 129, 270}, {0, 1, 65, 129, 270}, true},
        {1, 1, 72, {0, 4, 100}, {0, 4, 100}, false},
        {3, 1, 6, {0, 1, 71}, {0, 130, 230}, true},  // more keys than queries, as with a KV cache
        {2, 2, 128, {0, 0, 66}, {0, 0, 66}, true},
        {2, 1, 8, {0}, {0}, true},
        {1, 1, 256, {0, 66}, {0, 66}, true},
        {2, 1, 8, {0, 3, 400}, {0, 3, 400}, true, 70},  // sliding windows
        {1, 1, 8, {0, 1, 91}, {0, 130, 230}, true, 5},
    };
    for (const DType dtype : {DType::fp32, DType::bf16}) {
        for (const Shape& shape : shapes) {
            INFO("heads of ", shape.d, ", elements of ", size_of(dtype), " bytes");
            const int64_t queries = shape.query_offsets.back(), keys = shape.key_offsets.back();
            const int64_t q_width = shape.heads * shape.d, k_width = shape.key_heads * shape.d;
            const Tensor kv = random(keys, 2 * k_width, dtype), dkv = output(keys, 2 * k_width, dtype);
            const AttentionForward forward{
                output(queries, q_width, dtype),
                output(queries, shape.heads),
                random(queries, q_width, dtype),
                kv.slice_columns(0, k_width),
                kv.slice_columns(k_width, k_width),
                {indices(shape.query_offsets), indices(shape.key_offsets), shape.causal, keys, 0, shape.window}};
            const AttentionBackward backward{output(queries, q_width, dtype), dkv.slice_columns(0, k_width),
                                             dkv.slice_columns(k_width, k_width), random(queries, q_width, dtype),
                                             forward};
            run(forward);
            run(backward);

            PlainAttention plain{values(forward.q), values(forward.k), values(forward.v), values(backward.dout)};
            plain.compute(shape);
            check_close(forward.out, plain.out, tolerance_of(dtype));
            check_close(backward.dv, plain.dv, tolerance_of(dtype));
            // These two go through the rounded `out`, in a difference of larger numbers.
            check_close(backward.dq, plain.dq, 8 * tolerance_of(dtype));
            check_close(backward.dk, plain.dk, 8 * tolerance_of(dtype));
        }
    }
}

TEST_CASE_FIXTURE(KernelTest, "attention: scores far beyond the range of exp") {
    const Tensor offsets = indices({0, 2});
    const AttentionForward op{output(2, 1),      output(2, 1),    from({100, -100}, 2),
                              from({30, 40}, 2), from({1, 2}, 2), {offsets, offsets, false, 2}};
    run(op);
    CHECK(values(op.out) == std::vector<float>{2, 1});
    CHECK(values(op.lse) == std::vector<float>{4000, -3000});
}

}  // namespace titanite::test
