// Each backward kernel against finite differences of its forward kernel, at sizes that fill no vector exactly.
#include "kernels/activation.h"
#include "kernels/attention.h"
#include "kernels/balance.h"
#include "kernels/cross_entropy.h"
#include "kernels/dispatch.h"
#include "kernels/matmul.h"
#include "kernels/norm.h"
#include "kernels/patches.h"
#include "kernels/rope.h"
#include "kernels/router.h"
#include "kernels/rows.h"
#include "tests/support/tensors.h"

namespace titanite::test {

TEST_CASE_FIXTURE(KernelTest, "gradient: matmul and its bias") {
    const Tensor x = random(5, 19), w = random(7, 19), bias = random(7), y = output(5, 7), dy = random(5, 7);
    const auto forward = [&] { return run(Matmul{y, x, w, MatmulForm::a_bt, bias}), y; };
    const Tensor dx = output(5, 19), dw = output(7, 19), dbias = zeros(7);
    run(Matmul{dx, dy, w, MatmulForm::a_b});
    run(Matmul{dw, dy, x, MatmulForm::at_b});
    run(AddRowSum{dbias, dy});
    check_gradient(dx, x, dy, forward);
    check_gradient(dw, w, dy, forward);
    check_gradient(dbias, bias, dy, forward);
}

TEST_CASE_FIXTURE(KernelTest, "gradient: grouped matmul, where an expert without tokens gets exactly zero") {
    const Tensor offsets = indices({0, 4, 4, 9});
    const Tensor x = random(9, 6), w = random(3 * 5, 6), y = output(9, 5), dy = random(9, 5);
    const auto forward = [&] { return run(GroupedMatmul{y, x, w, MatmulForm::a_bt, offsets}), y; };
    const Tensor dx = output(9, 6), dw = output(3 * 5, 6);
    run(GroupedMatmul{dx, dy, w, MatmulForm::a_b, offsets});
    run(GroupedMatmul{dw, dy, x, MatmulForm::at_b, offsets});
    check_gradient(dx, x, dy, forward);
    check_gradient(dw, w, dy, forward);
    CHECK(values(dw.slice_rows(5, 5)) == std::vector<float>(30, 0));
}

TEST_CASE_FIXTURE(KernelTest, "gradient: RMSNorm and LayerNorm, with the residual stream") {
    for (const bool layer_norm : {false, true}) {
        CAPTURE(layer_norm);
        const Tensor x = random(3, 37), residual = random(3, 37), weight = random(37), dy = random(3, 37);
        const Tensor bias = layer_norm ? random(37) : Tensor();
        Tensor sum;
        const auto forward = [&] {  // norm(x + residual) + (x + residual)
            Tensor y = output(3, 37);
            sum = clone(x);
            run(NormForward{y, sum, residual, weight, bias, 1e-2F});
            return run(Add{y, y, sum}), y;
        };
        forward();
        const Tensor dx = output(3, 37), dweight = zeros(37), dbias = layer_norm ? zeros(37) : Tensor();
        run(NormBackward{dx, dweight, dbias, dy, dy, sum, weight, 1e-2F});
        check_gradient(dx, x, dy, forward);
        check_gradient(dx, residual, dy, forward);
        check_gradient(dweight, weight, dy, forward);
        if (layer_norm) check_gradient(dbias, bias, dy, forward);
    }
}

TEST_CASE_FIXTURE(KernelTest, "gradient: SwiGLU") {
    const Tensor gate_up = random(3, 2 * 21), y = output(3, 21), dy = random(3, 21), dgate_up = output(3, 2 * 21);
    run(SwigluBackward{dgate_up, dy, gate_up});
    check_gradient(dgate_up, gate_up, dy, [&] { return run(SwigluForward{y, gate_up}), y; });
}

TEST_CASE_FIXTURE(KernelTest, "gradient: both forms of GELU") {
    for (const Gelu form : {Gelu::erf, Gelu::tanh}) {
        const Tensor x = random(3, 41), y = output(3, 41), dy = random(3, 41), dx = output(3, 41);
        run(GeluBackward{dx, dy, x, form});
        check_gradient(dx, x, dy, [&] { return run(GeluForward{y, x, form}), y; });
    }
}

TEST_CASE_FIXTURE(KernelTest, "gradient: RoPE, with and without the q/k norm") {
    const Tensor table = output(3, 18);
    run(RopeTable{table, indices({0, 0, 5, 2, 9, 30}, 2), random(9), indices({0, 1, 0, 1, 0, 1, 0, 0, 0})});
    for (const bool normed : {false, true}) {
        CAPTURE(normed);
        const auto if_normed = [&](const Tensor& tensor) { return normed ? tensor : Tensor(); };
        const Tensor qk = random(3, 4 * 18).slice_columns(0, 3 * 18), y = output(3, 3 * 18), dy = random(3, 3 * 18);
        const Tensor q_weight = if_normed(random(18)), k_weight = if_normed(random(18));
        const auto forward = [&] { return run(RopeForward{y, qk, table, q_weight, k_weight, 2, 1e-2F}), y; };
        const Tensor dqk = clone(dy), dq_weight = if_normed(zeros(18)), dk_weight = if_normed(zeros(18));
        run(RopeBackward{dqk, dq_weight, dk_weight, qk, table, q_weight, k_weight, 2, 1e-2F});
        check_gradient(dqk, qk, dy, forward);
        if (!normed) continue;
        check_gradient(dq_weight, q_weight, dy, forward);
        check_gradient(dk_weight, k_weight, dy, forward);
    }
}

TEST_CASE_FIXTURE(KernelTest, "gradient: partial RoPE, with zero-centred norms") {
    const RopeForward op{output(3, 36), random(3, 36), random(3, 4), random(18), random(18), 1, 1e-2F, 14, 1};
    const auto forward = [&] { return run(op), op.out; };
    const Tensor dy = random(3, 36), dqk = clone(dy), dq_weight = zeros(18), dk_weight = zeros(18);
    run(RopeBackward{dqk, dq_weight, dk_weight, op.qk, op.table, op.q_weight, op.k_weight, 1, 1e-2F, 14, 1});
    check_gradient(dqk, op.qk, dy, forward);
    check_gradient(dq_weight, op.q_weight, dy, forward);
}

TEST_CASE_FIXTURE(KernelTest, "gradient: attention, over more than one tile") {
    for (const bool causal : {false, true}) {
        CAPTURE(causal);
        const Tensor offsets = indices({0, 3, 70}), dout = random(70, 2 * 6);
        const AttentionForward op{output(70, 2 * 6), output(70, 2), random(70, 2 * 6),
                                  random(70, 6),     random(70, 6), {offsets, offsets, causal, 67}};
        const auto forward = [&] { return run(op), op.out; };
        forward();
        const AttentionBackward backward{output(70, 2 * 6), output(70, 6), output(70, 6), dout, op};
        run(backward);
        check_gradient(backward.dq, op.q, dout, forward);
        check_gradient(backward.dk, op.k, dout, forward);
        check_gradient(backward.dv, op.v, dout, forward);
    }
}

TEST_CASE_FIXTURE(KernelTest, "gradient: embedding, with repeated ids, image tokens and a padding id") {
    const Tensor table = random(5, 131), ids = indices({3, -1, 3, 0, 4}), y = output(5, 131), dy = random(5, 131);
    const Tensor dtable = zeros(5, 131), padded = zeros(5, 131);
    run(EmbeddingBackward{dtable, dy, ids, -1});
    check_gradient(dtable, table, dy, [&] { return run(GatherRows{y, table, ids}), y; });

    run(EmbeddingBackward{padded, dy, ids, 3});
    run(Zero{dtable.slice_rows(3, 1)});
    CHECK(values(padded) == values(dtable));
}

TEST_CASE_FIXTURE(KernelTest, "gradient: adding to rows") {
    const Tensor base = random(6, 9), x = random(3, 9), rows = indices({4, 0, 2}), dy = random(6, 9), dx = output(3, 9);
    run(GatherRows{dx, dy, rows});
    check_gradient(dx, x, dy, [&] {
        Tensor y = clone(base);
        return run(AddToRows{y, x, rows}), y;
    });
}

TEST_CASE_FIXTURE(KernelTest, "gradient: the resampled position table") {
    const Tensor places = indices({0, 0, 4, 6, 1, 2, 4, 6, 3, 5, 4, 6, 2, 1, 4, 6, 0, 1, 1, 2}, 4);
    const Tensor table = random(9, 11), dy = random(5, 11), dtable = zeros(9, 11);
    run(PositionsBackward{dtable, dy, places, 3});
    check_gradient(dtable, table, dy, [&] {
        Tensor y = zeros(5, 11);
        return run(AddPositions{y, table, places, 3}), y;
    });
}

TEST_CASE_FIXTURE(KernelTest, "gradient: the router, normalized or not") {
    // Far enough apart that a nudge changes no choice.
    const Tensor logits = from({0.1F, 1.2F, -0.7F, 0.8F, 0.4F, 2.0F, -1.0F, 0.3F, 1.1F, 1.5F}, 2, 5);
    for (const bool normalize : {false, true}) {
        CAPTURE(normalize);
        const RouterForward op{output(2, 3), device->empty(DType::int32, 2, 3), logits, normalize};
        const auto forward = [&] { return run(op), op.weights; };
        forward();
        const Tensor dweights = random(2, 3), dlogits = output(2, 5);
        run(RouterBackward{dlogits, dweights, op});
        check_gradient(dlogits, logits, dweights, forward);
    }
}

TEST_CASE_FIXTURE(KernelTest, "gradient: the balancing loss, added to what is there") {
    const Tensor counts = from({4, 0, 1, 3, 0, 0, 0, 0, 0, 0, 1, 2, 0, 0, 9}, 3, 5), offsets = indices({0, 3, 3, 4});
    const Tensor logits = random(4, 5), losses = output(4), dlogits = zeros(4, 5);
    run(BalanceLoss{losses, dlogits, logits, counts, offsets, 2, 3});
    run(BalanceLoss{losses, dlogits, logits, counts, offsets, 2, -1});
    check_gradient(dlogits, logits, from({2, 2, 2, 2}, 4), [&] {
        return run(BalanceLoss{losses, {}, logits, counts, offsets, 2, 0}), losses;
    });
}

TEST_CASE_FIXTURE(KernelTest, "gradient: dispatching to experts and combining") {
    const Slots slots{indices({3, 0, 1, -1, -1, 2}, 2)};  // two choices are of other ranks' experts
    const Tensor x = random(3, 19), sorted = random(4, 19), dx = output(3, 19), dsorted = random(4, 19);
    run(Combine{dx, dsorted, slots});
    check_gradient(dx, x, dsorted, [&] { return run(Dispatch{sorted, x, slots}), sorted; });

    const ExpertSwiglu forward{output(4, 19), random(4, 2 * 19), random(3, 2), slots};
    const ExpertSwigluBackward backward{output(4, 2 * 19), output(3, 2), random(4, 19), forward};
    run(backward);
    const std::vector<float> made_again = values(forward.hidden);
    const auto hidden = [&] { return run(forward), forward.hidden; };
    check_close(hidden(), made_again, 1e-6);
    check_gradient(backward.dgate_up, forward.gate_up, backward.dhidden, hidden);
    check_gradient(backward.dweights, forward.weights, backward.dhidden, hidden);
}

TEST_CASE_FIXTURE(KernelTest, "gradient: cross-entropy") {
    const Tensor logits = random(3, 23), targets = indices({0, 22, 7}), scores = output(3, 2), dlogits = clone(logits);
    run(CrossEntropy{scores, dlogits, targets, 2});
    check_gradient(dlogits, logits, from({2, 2, 2}, 3), [&] {
        return run(CrossEntropy{scores, logits, targets, 0}), scores.slice_columns(0, 1);
    });
}

}  // namespace titanite::test
