// The cases of router.h, dispatch.h, expert_gate_up.h and balance.h.
#include "kernels/balance.h"
#include "kernels/bench/cases/common.h"
#include "kernels/expert_gate_up.h"
#include "kernels/router.h"

namespace titanite::bench {
namespace {

// Random slots for one in `ranks` of the choices, as under expert parallelism.
Slots slots_for(Operands& in, int64_t rows, int64_t k, int64_t ranks) {
    const int64_t used = divide_up(rows * k, ranks);
    Values slots = shuffled(in.random(), rows * k);
    std::replace_if(
        slots.begin(), slots.end(), [&](float slot) { return slot >= used; }, -1);
    return {in.given(rows, k, indices, slots), rows * k - used};
}

// Where some rows are left alone, they must keep what they had.
Tensor sorted_output(Operands& in, int64_t rows, int64_t width, int64_t ranks) {
    return ranks == 1 ? in.output(rows, width) : in.input(rows, width);
}

}  // namespace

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

void Cases::sort_by_expert(int64_t rows, int64_t experts, int64_t k, int64_t ranks) {
    const int64_t mine = experts / ranks;
    declare("sort_by_expert", fmt::format("{}, {} of {}, {} here", rows, k, experts, mine), [=](Operands& in) {
        // Each token takes k neighbours from a shuffled list, of which the last quarter gets nothing.
        const Random random = in.random();
        const Values order = shuffled(random, experts);
        const int64_t used = std::max(k, experts - experts / 4);
        const auto choice = [&](int64_t i) { return order[(random.bits(i / k) % used + i % k) % used]; };
        return Call(SortByExpert{in.output(mine + 1, 1, vector_int32), in.output(rows, k, indices),
                                 in.given(rows, k, indices, tabulate(rows * k, choice)),
                                 static_cast<int32_t>(ranks / 2 * mine)},
                    exact);
    });
}

void Cases::dispatch(int64_t rows, int64_t k, int64_t width, int64_t ranks) {
    const std::string sizes = fmt::format("{} x {} x {}{}", rows, k, width, when(ranks > 1, ", some here"));
    declare("dispatch", sizes, [=](Operands& in) {
        return Call(
            Dispatch{sorted_output(in, rows * k, width, ranks), in.input(rows, width), slots_for(in, rows, k, ranks)},
            exact);
    });
    declare("combine", sizes, [=](Operands& in) {
        return Call(Combine{in.output(rows, width), in.input(rows * k, width), slots_for(in, rows, k, ranks)});
    });
}

void Cases::expert_swiglu(int64_t rows, int64_t k, int64_t width, int64_t ranks) {
    const std::string sizes = fmt::format("{} x {} x {}{}", rows, k, width, when(ranks > 1, ", some here"));
    const auto forward = [=](Operands& in, const Tensor& hidden) {
        return ExpertSwiglu{hidden, in.input(rows * k, 2 * width, {}, 3), in.input(rows, k, flat_fp32),
                            slots_for(in, rows, k, ranks)};
    };
    declare("expert_swiglu", sizes,
            [=](Operands& in) { return Call(forward(in, sorted_output(in, rows * k, width, ranks))); });
    declare("expert_swiglu_backward", sizes, [=](Operands& in) {
        const Tensor dhidden = in.input(rows * k, width);
        return Call(ExpertSwigluBackward{sorted_output(in, rows * k, 2 * width, ranks), in.output(rows, k, flat_fp32),
                                         dhidden, forward(in, dhidden)},
                    sum_of(width));
    });
}

// Choices beyond the experts' rows have no slot.
void Cases::expert_gate_up(const std::vector<int64_t>& counts, int64_t k, int64_t inputs, int64_t inner) {
    const int64_t used = total(counts);
    const int64_t tokens = divide_up(used, k);
    const std::string sizes = fmt::format("{} x {} -> {}, {} experts", used, inputs, 2 * inner, counts.size());
    for (const std::string wanted : {"both", "hidden", "gate_up"}) {
        declare("expert_gate_up", fmt::format("{}: {}", wanted, sizes), [=](Operands& in) {
            Values slots = shuffled(in.random(), tokens * k);
            for (float& slot : slots) slot = slot < used ? slot : -1;
            const auto output = [&](int64_t width) { return sorted_output(in, tokens * k, width, 1 + used % k); };
            Tolerance tolerance = sum_of(inputs);
            tolerance.bf16_roundings = 4;  // gate and up are rounded before SwiGLU
            return Call(ExpertGateUp{wanted != "gate_up" ? output(inner) : Tensor(),
                                     wanted != "hidden" ? output(2 * inner) : Tensor(),
                                     in.input(tokens, inputs),
                                     in.input(std::ssize(counts) * 2 * inner, inputs, matrix, 1 / std::sqrt(inputs)),
                                     offsets_of(in, counts),
                                     in.input(tokens, k, flat_fp32),
                                     {in.given(tokens, k, indices, slots), tokens * k - used}},
                        tolerance);
        });
    }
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
