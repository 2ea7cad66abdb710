// Forward kernels at the edges that training on the reference cases does not reach.
#include "kernels/activation.h"
#include "kernels/adamw.h"
#include "kernels/balance.h"
#include "kernels/cpu/math.h"
#include "kernels/cross_entropy.h"
#include "kernels/dispatch.h"
#include "kernels/router.h"
#include "kernels/rows.h"
#include "tests/support/tensors.h"

namespace titanite::test {

TEST_CASE("values: fast_exp is within 2 units in the last place, and keeps NaN") {
    double worst = 0;
    for (int i = -87000; i <= 88000; i++) {
        const float x = static_cast<float>(i) / 1000;
        worst = std::max(worst, std::abs(cpu::fast_exp(x) / std::exp(static_cast<double>(x)) - 1));
    }
    CHECK(worst < 0x1p-22);
    CHECK(cpu::fast_exp(-INFINITY) == 0);
    CHECK(std::isnan(cpu::fast_exp(NAN)));
}

TEST_CASE_FIXTURE(KernelTest, "values: GELU against the standard library, far into both tails") {
    std::vector<float> inputs{-1e4F, -50, 50, 1e4F};
    for (int i = -80; i <= 80; i++) inputs.push_back(static_cast<float>(i) / 10);
    const Tensor x = from(inputs, 1, std::ssize(inputs)), y = output(1, std::ssize(inputs));
    for (const Gelu form : {Gelu::erf, Gelu::tanh}) {
        run(GeluForward{y, x, form});
        const std::vector<float> actual = values(y);
        for (size_t i = 0; i < inputs.size(); i++) {
            const double v = inputs[i];
            const double sign = form == Gelu::erf ? std::erf(v / std::sqrt(2))
                                                  : std::tanh(std::sqrt(2 / M_PI) * (v + 0.044715 * v * v * v));
            CHECK(std::abs(actual[i] - v * (1 + sign) / 2) <= 3e-7 * std::abs(v));
        }
    }
}

TEST_CASE_FIXTURE(KernelTest, "values: cross-entropy over a real vocabulary, with ties and huge logits") {
    const Tensor flat = output(2, 2);
    run(CrossEntropy{flat, zeros(2, 151936), indices({0, 151935}), 0});
    check_close(flat, {std::log(151936), 1, std::log(151936), 0}, 1e-7);  // a tie goes to the first, as in argmax

    const Tensor steep = output(2, 2);
    run(CrossEntropy{steep, from({1000, -1000, 0, 1000, -1000, 0}, 2, 3), indices({0, 1}), 0});
    CHECK(values(steep) == std::vector<float>{0, 1, 2000, 0});
}

TEST_CASE_FIXTURE(KernelTest, "values: a summary of some logits, and of none") {
    const Tensor logits = from({1, 3, 3, -2, -2, -2}, 2, 3), targets = indices({10, 13}), summary = output(2, 4);
    run(SummarizeLogits{summary, logits, targets, 10});
    check_close(summary, {3, 2 + std::exp(-2), 11, 1, -2, 3, 10, 0}, 1e-7);
    run(SummarizeLogits{summary, logits.slice_columns(0, 0), targets, 10});
    const float lowest = std::numeric_limits<float>::lowest();
    CHECK(values(summary) == std::vector<float>{lowest, 0, 10, 0, lowest, 0, 10, 0});
}

TEST_CASE_FIXTURE(KernelTest, "values: cross-entropy is the same when the vocabulary is split") {
    constexpr int64_t rows = 6, words = 41, parts = 6;
    constexpr int64_t starts[parts + 1]{0, 0, 19, 20, 20, words, words};
    const Tensor targets = indices({3, 25, 19, 40, 20, 0});
    std::vector<float> numbers = values(random(rows, words));
    for (const int64_t row : {0, 1}) numbers[row * words + 3] = numbers[row * words + 25] = 6;  // ties across parts
    numbers[2 * words + 19] = 200;
    for (int64_t word = 0; word < words; word++) numbers[3 * words + word] -= 200;

    for (const DType dtype : {DType::fp32, DType::bf16}) {
        for (const float scale : {0.0F, 0.5F}) {
            const Tensor whole = from(numbers, rows, words, dtype), split = clone(whole), expected = output(rows, 2);
            run(CrossEntropy{expected, whole, targets, scale});
            const Tensor summaries = output(parts * rows, 4);
            const auto part = [&](int64_t i) { return split.slice_columns(starts[i], starts[i + 1] - starts[i]); };
            for (int64_t i = 0; i < parts; i++)
                run(SummarizeLogits{summaries.slice_rows(i * rows, rows), part(i), targets, starts[i]});
            for (int64_t i = 0; i < parts; i++) {
                const Tensor scores = output(rows, 2);
                run(SplitCrossEntropy{scores, part(i), summaries, targets, starts[i], scale});
                check_close(scores, values(expected), 1e-6);
                CHECK(values(scores.slice_columns(1, 1).slice_rows(0, 3)) == std::vector<float>{1, 0, 1});
            }
            check_close(split, values(whole), scale == 0 ? 0 : tolerance_of(dtype));
        }
    }
}

TEST_CASE_FIXTURE(KernelTest, "values: adding some columns leaves the others alone") {
    const Tensor wide = from({1, 2, 3, 4, 5, 6}, 2, 3), right = wide.slice_columns(1, 2);
    run(Add{right, right, from({10, 20, 30, 40}, 2, 2)});
    CHECK(values(wide) == std::vector<float>{1, 12, 23, 4, 35, 46});
}

TEST_CASE_FIXTURE(KernelTest, "values: parts are added in order, and rounded once") {
    // 256 + 1 is 256 in bf16, and 2^30 + 1 is 2^30 in fp32.
    const Tensor two = output(2, 1, DType::bf16);
    run(SumParts{two, from({256, 0x1p30F, 1, -0x1p30F, 1, 1}, 6, 1, DType::bf16)});
    CHECK(values(two) == std::vector<float>{258, 1});

    const Tensor parts = random(3 * 7, 301), sum = output(7, 301), expected = clone(parts.slice_rows(0, 7));
    run(SumParts{sum, parts});
    for (const int64_t first : {7, 14}) run(Add{expected, expected, parts.slice_rows(first, 7)});
    CHECK(values(sum) == values(expected));
}

TEST_CASE_FIXTURE(KernelTest, "values: each sample's choices, and its balancing loss on some of its tokens") {
    const Tensor counts = output(4, 3);
    run(CountChoices{counts, indices({0, 1, 0, 2, 1, 0, 2, 1}, 2), indices({0, 0, 3, 3, 4})});
    CHECK(values(counts) == std::vector<float>{0, 0, 0, 3, 2, 1, 0, 0, 0, 0, 1, 1});

    // Of the three tokens of the second sample, two are here.
    const Tensor losses = output(3), logits = from({0, 0, 0, 100, 0, 0, 0, std::log(2.0F), std::log(5.0F)}, 3, 3);
    run(BalanceLoss{losses, zeros(3, 3), logits, counts, indices({0, 0, 2, 2, 3}), 2, 1});
    check_close(losses, {2, 3, 3 * 7.0 / 8}, 1e-6);
}

TEST_CASE_FIXTURE(KernelTest, "values: the router's choices, and their stable sort") {
    const RouterForward routing{output(3, 2), device->empty(DType::int32, 3, 2),
                                from({0, 5, 0, 5, 1, 0, 0, 9, 7, 7, 7, 7}, 3, 4), true};
    run(routing);
    CHECK(device->download<int32_t>(routing.experts) == std::vector{1, 3, 3, 0, 0, 1});
    const SortByExpert sorting{indices({9, 9, 9, 9, 9}), device->empty(DType::int32, 3, 2), routing.experts};
    run(sorting);
    CHECK(device->download<int32_t>(sorting.offsets) == std::vector{0, 2, 4, 4, 6});
    CHECK(device->download<int32_t>(sorting.slots) == std::vector{2, 4, 5, 0, 1, 3});

    const SortByExpert some{indices({9, 9, 9}), sorting.slots, routing.experts, 1};
    run(some);
    CHECK(device->download<int32_t>(some.offsets) == std::vector{0, 2, 2});
    CHECK(device->download<int32_t>(some.slots) == std::vector{0, -1, -1, -1, -1, 1});
}

TEST_CASE_FIXTURE(KernelTest, "values: AdamW rounds the new weights") {
    const AdamW op{from({1, -2}, 2),
                   from({0.5F, 0}, 2),
                   from({4, 0}, 2),
                   from({4, 0}, 2),
                   output(2, 1, DType::bf16),
                   from({0.5F}, 1),
                   {.one_minus_beta1 = 0.5F,
                    .one_minus_beta2 = 0.25F,
                    .eps = 1,
                    .step_size = 0.1F,
                    .correction = 2,
                    .decay = 0.5F}};
    run(op);
    check_close(op.master, {0.5 - 0.1 * 1.25 / 5, -1}, 1e-7);
    CHECK(values(op.rounded) == std::vector<float>{0.474609375F, -1});
}

TEST_CASE_FIXTURE(KernelTest, "values: a sum of many squares keeps its precision") {
    const Tensor sum = output(1);
    run(SumSquares{sum, from(std::vector<float>(3'000'001, 0.1F), 3'000'001)});
    check_close(sum, {3'000'001 * 0.01}, 1e-6);
}

TEST_CASE("values: rows beyond element 2^31") {
    const auto device = Device::cpu(int64_t{5} << 30, 1);  // address space, of which two pages are touched
    const Tensor table = device->empty(DType::bf16, 14'200, 151'936), row = device->empty(DType::bf16, 1, 151'936);
    device->run(Zero{table.slice_rows(14'199, 1)});
    table.data<Bf16>()[int64_t{14'199} * 151'936 + 7] = narrow<Bf16>(3);
    device->run(GatherRows{row, table, device->upload(std::vector{14'199}, 1)});
    CHECK(widen(row.data<Bf16>()[7]) == 3);
}

}  // namespace titanite::test
