// The delta net's kernels: the chunked rule against its token-by-token definition, and each backward against finite
// differences.
#include "kernels/conv.h"
#include "kernels/delta_rule.h"
#include "kernels/gate.h"
#include "kernels/head_norm.h"
#include "tests/support/tensors.h"

namespace titanite::test {
namespace {

struct DeltaNetTest : KernelTest {
    // Each head fades by about `fading` a token.
    DeltaRuleForward rule(const std::vector<int32_t>& offsets, int64_t key_heads, int64_t heads, int64_t dk, int64_t dv,
                          float fading) {
        const int64_t tokens = offsets.back();
        const Tensor qk = random(tokens, 2 * key_heads * dk);
        run(HeadNormForward{qk, {.x = clone(qk), .head_size = dk, .eps = 0, .scale = 1 / std::sqrt(1.0F * dk)}});
        std::vector<float> gates = values(random(tokens, 2 * heads));
        for (int64_t i = 0; i < std::ssize(gates); i++)
            gates[i] = -std::abs(gates[i]) * (i % (2 * heads) < heads ? fading : 1);
        const DeltaRuleInputs in{qk.slice_columns(0, key_heads * dk),
                                 qk.slice_columns(key_heads * dk, key_heads * dk),
                                 random(tokens, heads * dv),
                                 from(gates, tokens, 2 * heads),
                                 indices(offsets),
                                 key_heads};
        return {output(tokens, heads * dv), output(in.chunk_slots() * in.state_rows(), dv), {}, in};
    }
};

// One head of one sequence.
void by_definition(std::vector<double>& out, const DeltaRuleInputs& in, int64_t head, int64_t start, int64_t end) {
    const int64_t heads = in.value_heads(), dk = in.key_size(), dv = in.value_size();
    const int64_t key_column = head / (heads / in.key_heads) * dk;
    for (int64_t column = head * dv; column < (head + 1) * dv; column++) {
        std::vector<double> state(dk);
        for (int64_t t = start; t < end; t++) {
            const float *q = in.q.row<float>(t) + key_column, *k = in.k.row<float>(t) + key_column;
            double u = in.v.row<float>(t)[column];
            for (int64_t i = 0; i < dk; i++) u -= k[i] * (state[i] *= std::exp(1.0 * in.gates.row<float>(t)[head]));
            u *= std::exp(1.0 * in.gates.row<float>(t)[heads + head]);
            for (int64_t i = 0; i < dk; i++)
                out[t * heads * dv + column] += q[i] * (state[i] += k[i] * u) / std::sqrt(dk);
        }
    }
}

}  // namespace

TEST_CASE_FIXTURE(DeltaNetTest, "delta rule: chunks give what tokens do, however fast the state fades") {
    const std::vector<int32_t> offsets{0, 1, 65, 65, 130, 400};
    for (const float fading : {0.0F, 0.01F, 1.0F, 300.0F}) {
        CAPTURE(fading);
        const DeltaRuleForward op = rule(offsets, 2, 4, 20, 9, fading);
        run(op);
        std::vector<double> expected(op.out.size());
        for (size_t i = 0; i + 1 < offsets.size(); i++) {
            for (int64_t head = 0; head < 4; head++) by_definition(expected, op.in, head, offsets[i], offsets[i + 1]);
        }
        check_close(op.out, expected, fading > 1 ? 1e-3 : 2e-5);  // c then has an error of 1e-3, as in transformers
    }
}

TEST_CASE_FIXTURE(DeltaNetTest, "delta rule: a carried state goes on where it stopped") {
    const DeltaRuleForward whole = rule({0, 100}, 1, 2, 8, 5, 0.01F);
    run(whole);
    const Tensor out = output(100, 10), carried = zeros(16, 5);
    for (const Extent part : {Extent{0, 70}, {70, 1}, {71, 29}}) {
        const auto rows = [&](const Tensor& x) { return x.slice_rows(part.first, part.count); };
        const DeltaRuleInputs in{rows(whole.in.q),
                                 rows(whole.in.k),
                                 rows(whole.in.v),
                                 rows(whole.in.gates),
                                 indices({0, static_cast<int32_t>(part.count)}),
                                 1};
        run(DeltaRuleForward{rows(out), output(in.chunk_slots() * 16, 5), carried, in});
    }
    check_close(out, values(whole.out), 1e-5);
}

TEST_CASE_FIXTURE(DeltaNetTest, "gradient: the delta rule, over three chunks and with shared keys") {
    const DeltaRuleForward op = rule({0, 2, 133}, 1, 2, 6, 3, 0.02F);
    const auto forward = [&] { return run(op), op.out; };
    forward();
    const DeltaRuleBackward back{output(133, 6), output(133, 6), output(133, 6), output(133, 4),
                                 random(133, 6), op.states,      op.in};
    run(back);
    check_gradient(back.dq, op.in.q, back.dout, forward);
    check_gradient(back.dk, op.in.k, back.dout, forward);
    check_gradient(back.dv, op.in.v, back.dout, forward);
    check_gradient(back.dgates, op.in.gates, back.dout, forward);
}

TEST_CASE_FIXTURE(KernelTest, "gradient: the delta rule's gates") {
    const DeltaGatesForward op{output(5, 6), random(5, 3), random(5, 3), random(3), random(3)};
    const auto forward = [&] { return run(op), op.gates; };
    forward();
    const DeltaGatesBackward back{output(5, 3), output(5, 3), zeros(3), zeros(3), random(5, 6), op};
    run(back);
    check_gradient(back.da, op.a, back.dgates, forward);
    check_gradient(back.db, op.b, back.dgates, forward);
    check_gradient(back.da_log, op.a_log, back.dgates, forward);
    check_gradient(back.ddt_bias, op.dt_bias, back.dgates, forward);
}

TEST_CASE_FIXTURE(KernelTest, "gradient: the convolution, which stays within each sequence") {
    const ConvForward op{output(14, 5), random(14, 5), random(5, 4), indices({0, 2, 2, 3, 14})};
    const ConvBackward back{output(14, 5), zeros(5, 4), random(14, 5), op.x, op.weight, op.offsets};
    run(back);
    const auto forward = [&] { return run(op), op.out; };
    check_gradient(back.dx, op.x, back.dy, forward);
    check_gradient(back.dweight, op.weight, back.dy, forward);

    const Tensor y = output(4);  // SiLU leaves such large numbers as they are
    run(ConvForward{y, from({20, 30, 40, 50}, 4), from({100, 10, 1}, 1, 3), indices({0, 3, 4})});
    check_close(y, {20, 230, 2340, 50}, 1e-7);
}

TEST_CASE_FIXTURE(KernelTest, "gradient: the norm of each head, gated or not") {
    for (const bool gated : {false, true}) {
        const HeadNormForward op{
            output(3, 38),
            {random(3, 38), gated ? random(19) : Tensor(), gated ? random(3, 38) : Tensor(), 19, 1e-2F, 0.5F}};
        const HeadNormBackward back{output(3, 38), gated ? zeros(19) : Tensor(), gated ? output(3, 38) : Tensor(),
                                    random(3, 38), op.in};
        run(back);
        const auto forward = [&] { return run(op), op.out; };
        check_gradient(back.dx, op.in.x, back.dy, forward);
        if (!gated) continue;
        check_gradient(back.dweight, op.in.weight, back.dy, forward);
        check_gradient(back.dgate, op.in.gate, back.dy, forward);
    }
}

TEST_CASE_FIXTURE(KernelTest, "gradient: a sigmoid gate, for each element or for a row") {
    for (const int64_t gates : {21, 1}) {
        const GateForward op{output(3, 21), random(3, 21), random(3, gates)};
        const GateBackward back{output(3, 21), output(3, gates), random(3, 21), op.x, op.gate};
        run(back);
        const auto forward = [&] { return run(op), op.out; };
        check_gradient(back.dx, op.x, back.dy, forward);
        check_gradient(back.dgate, op.gate, back.dy, forward);
    }
}

}  // namespace titanite::test
