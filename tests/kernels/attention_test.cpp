// Tiled attention, forward and backward, against its definition, one query at a time.
#include "kernels/attention.h"

#include <omp.h>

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
        double total = 0, expected = 0, expected_terms = 0;
        for (size_t j = 0; j < keys.size(); j++) {
            for (int64_t i = 0; i < d; i++) {
                p[j] += scale * q[query + i] * k[keys[j] + i];
                dp[j] += static_cast<double>(dout[query + i]) * v[keys[j] + i];
            }
            total += p[j] = std::exp(p[j]);
        }
        for (size_t j = 0; j < keys.size(); j++) expected += (p[j] /= total) * dp[j];
        for (size_t j = 0; j < keys.size(); j++) {
            for (int64_t i = 0; i < d; i++) expected_terms += std::abs(p[j] * dout[query + i] * v[keys[j] + i]);
        }
        for (size_t j = 0; j < keys.size(); j++) {
            const double ds = scale * p[j] * (dp[j] - expected),
                         ds_terms = std::abs(ds) + scale * p[j] * expected_terms;
            for (int64_t i = 0; i < d; i++) {
                out[query + i] += p[j] * v[keys[j] + i];
                dv[keys[j] + i] += p[j] * dout[query + i];
                out_terms[query + i] += std::abs(p[j] * v[keys[j] + i]);
                dv_terms[keys[j] + i] += std::abs(p[j] * dout[query + i]);
                dq_terms[query + i] += ds_terms * std::abs(k[keys[j] + i]);
                dk_terms[keys[j] + i] += ds_terms * std::abs(q[query + i]);
                dq[query + i] += ds * k[keys[j] + i];
                dk[keys[j] + i] += ds * q[query + i];
            }
        }
    }

    void compute(const Shape& shape) {
        out = out_terms = dq = dq_terms = std::vector<double>(q.size());
        dk = dk_terms = dv = dv_terms = std::vector<double>(k.size());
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
    std::vector<double> out_terms, dq_terms, dk_terms, dv_terms;  // the sums of their terms' sizes
};

// In bf16, p and ds may be rounded before they are multiplied. So each expected sum moves towards the actual one, as
// far as rounding its terms could take it.
std::vector<double> with_terms_rounded(std::vector<double> sums, const std::vector<double>& terms,
                                       const std::vector<float>& actual, DType dtype) {
    for (size_t i = 0; i < sums.size() && dtype == DType::bf16; i++)
        sums[i] += std::clamp(actual[i] - sums[i], -terms[i] / 256, terms[i] / 256);
    return sums;
}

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
        {4, 1, 8, {0, 333}, {0, 333}, true},  // several tasks add to each key's gradient
        {5, 1, 4, {0, 131}, {0, 259}, false},
        {4, 1, 4, {0, 300}, {0, 500}, true, 100},  // and to some keys', none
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
            const auto check = [&](const Tensor& actual, const auto& sums, const auto& terms, double tolerance) {
                check_close(actual, with_terms_rounded(sums, terms, values(actual), dtype), tolerance);
            };
            check(forward.out, plain.out, plain.out_terms, tolerance_of(dtype));
            check(backward.dv, plain.dv, plain.dv_terms, tolerance_of(dtype));
            // These two go through `out`, in a difference of larger numbers. In bf16 their terms allow for that.
            const double tolerance = (dtype == DType::fp32 ? 8 : 1) * tolerance_of(dtype);
            check(backward.dq, plain.dq, plain.dq_terms, tolerance);
            check(backward.dk, plain.dk, plain.dk_terms, tolerance);
        }
    }
}

TEST_CASE_FIXTURE(KernelTest,
                  "attention: one key head's backward is shared among threads, and no bit depends on them") {
    const Tensor offsets = indices({0, 700});
    const AttentionForward forward{output(700, 32), output(700, 4), random(700, 32),
                                   random(700, 8),  random(700, 8), {offsets, offsets, true, 700}};
    run(forward);
    const Tensor dout = random(700, 32);
    const auto gradients_on = [&](int threads) {
        const Tensor all = output(700, 48);
        const int before = omp_get_max_threads();
        omp_set_num_threads(threads);
        run(AttentionBackward{all.slice_columns(0, 32), all.slice_columns(32, 8), all.slice_columns(40, 8), dout,
                              forward});
        omp_set_num_threads(before);
        return values(all);
    };
    CHECK(gradients_on(7) == gradients_on(1));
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
