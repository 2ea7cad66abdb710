// The cases of router.h and balance.h.
#include "kernels/balance.h"
#include "kernels/bench/cases/common.h"
#include "kernels/router.h"

namespace titanite::bench {

void Cases::router(int64_t rows, int64_t experts, int64_t k, bool normalize, bool ties) {
    const std::string sizes =
        fmt::format("{}, {} of {}{}{}", rows, k, experts, when(normalize, ", normalized"), when(ties, ", ties"));
    const auto forward = [=](Operands& in) {
        // Two logits of a row are equal or well apart, so that no rounding can change the choice.
        Values logits;
        for (int64_t row = 0; row < std::min<int64_t>(rows, 251); row++) {
            for (const float rank : shuffled(Random(row, "logits"), experts))
                logits.push_back((ties ? std::floor(rank / 3) : rank) * (2 + row % 7) / experts + row % 3 * 2);
        }
        return RouterForward{in.output(rows, k, flat_fp32), in.output(rows, k, indices),
                             in.given(rows, experts, flat_fp32, logits), normalize};
    };
    declare("router", sizes, [=](Operands& in) { return Call(forward(in), {.least_typical = 0}); });
    declare("router_backward", sizes, [=](Operands& in) {
        return Call(RouterBackward{in.output(rows, experts), in.input(rows, k, flat_fp32), in.prepare(forward(in))});
    });
}

void Cases::sort_by_expert(int64_t rows, int64_t experts, int64_t k) {
    declare("sort_by_expert", fmt::format("{}, {} of {}", rows, k, experts), [=](Operands& in) {
        // Each token takes k neighbours from a shuffled list, of which the last quarter gets nothing.
        const Random random = in.random();
        const Values order = shuffled(random, experts);
        const int64_t used = std::max(k, experts - experts / 4);
        const auto choice = [&](int64_t i) { return order[(random.bits(i / k) % used + i % k) % used]; };
        return Call(
            SortByExpert{in.output(experts + 1, 1, vector_int32), in.output(rows, k, indices),
                         in.output(rows * k, 1, indices), in.given(rows, k, indices, tabulate(rows * k, choice))},
            exact);
    });
}

void Cases::combine(int64_t rows, int64_t k, int64_t width) {
    const std::string sizes = fmt::format("{} x {} x {}", rows, k, width);
    const auto slots = [=](Operands& in) { return in.given(rows, k, indices, shuffled(in.random(), rows * k)); };
    declare("combine", sizes, [=](Operands& in) {
        return Call(
            CombineForward{in.output(rows, width), in.input(rows * k, width), slots(in), in.input(rows, k, flat_fp32)});
    });
    declare("combine", sizes + ", no weights, in place", [=](Operands& in) {
        const Tensor out = in.input(rows, width);
        return Call(CombineForward{out, in.input(rows * k, width), slots(in), {}, out});
    });
    declare("combine_backward", sizes, [=](Operands& in) {
        return Call(CombineBackward{in.output(rows * k, width), in.output(rows, k, flat_fp32), in.input(rows, width),
                                    in.input(rows * k, width), slots(in), in.input(rows, k, flat_fp32)},
                    sum_of(width));
    });
}

void Cases::balance(const std::vector<int64_t>& lengths, int64_t experts, int64_t k) {
    const int64_t rows = total(lengths);
    const int64_t samples = std::ssize(lengths);
    const std::string sizes = fmt::format("{} in {}, {} of {}", rows, samples, k, experts);
    declare("count_choices", sizes, [=](Operands& in) {
        const Random random = in.random();
        const Values choices = tabulate(rows * k, [&](int64_t i) { return random.bits(i) % experts; });
        return Call(CountChoices{in.output(samples, experts, vector_fp32), in.given(rows, k, indices, choices),
                                 offsets_of(in, lengths)},
                    exact);
    });
    declare("balance_loss", sizes, [=](Operands& in) {
        const Random random = in.random();
        const Values counts =
            tabulate(samples * experts, [&](int64_t i) { return random.bits(i) % 50 + (i % experts == 0); });
        return Call(
            BalanceLoss{in.output(rows, 1, flat_fp32), in.input(rows, experts), in.input(rows, experts, flat_fp32, 2),
                        in.given(samples, experts, vector_fp32, counts), offsets_of(in, lengths), k, 1.5F},
            {.least_typical = static_cast<double>(k)});  // the size of E f and of the loss, which cancel
    });
}

}  // namespace titanite::bench
