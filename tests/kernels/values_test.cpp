// Forward kernels at the edges that training on the reference cases does not reach.
#include "kernels/activation.h"
#include "kernels/adamw.h"
#include "kernels/cpu/math.h"
#include "kernels/cross_entropy.h"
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

TEST_CASE_FIXTURE(KernelTest, "values: the router's choices, and their stable sort") {
    const RouterForward routing{output(3, 2), device->empty(DType::int32, 3, 2),
                                from({0, 5, 0, 5, 1, 0, 0, 9, 7, 7, 7, 7}, 3, 4), true};
    run(routing);
    CHECK(device->download<int32_t>(routing.experts) == std::vector{1, 3, 3, 0, 0, 1});
    const SortByExpert sorting{indices({9, 9, 9, 9, 9}), device->empty(DType::int32, 3, 2),
                               device->empty(DType::int32, 6), routing.experts};
    run(sorting);
    CHECK(device->download<int32_t>(sorting.offsets) == std::vector{0, 2, 4, 4, 6});
    CHECK(device->download<int32_t>(sorting.tokens) == std::vector{1, 2, 0, 2, 0, 1});
    CHECK(device->download<int32_t>(sorting.slots) == std::vector{2, 4, 5, 0, 1, 3});
}

TEST_CASE_FIXTURE(KernelTest, "values: AdamW rounds the new weights and clears the gradient") {
    const AdamW op{from({1, -2}, 2),
                   from({0.5F, 0}, 2),
                   from({4, 0}, 2),
                   from({4, 0}, 2),
                   output(2, 1, DType::bf16),
                   {.clip = 0.5F,
                    .one_minus_beta1 = 0.5F,
                    .one_minus_beta2 = 0.25F,
                    .eps = 1,
                    .step_size = 0.1F,
                    .correction = 2,
                    .decay = 0.5F}};
    run(op);
    check_close(op.master, {0.5 - 0.1 * 1.25 / 5, -1}, 1e-7);
    CHECK(values(op.rounded) == std::vector<float>{0.474609375F, -1});
    CHECK(values(op.gradient) == std::vector<float>{0, 0});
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
