// The cases of the delta net's operations: conv.h, head_norm.h and delta_rule.h. And those of gate.h.
#include "kernels/bench/cases/common.h"
#include "kernels/conv.h"
#include "kernels/delta_rule.h"
#include "kernels/gate.h"
#include "kernels/head_norm.h"

namespace titanite::bench {
namespace {

constexpr int64_t distinct_heads = 1021;  // a prime, so that the tokens differ when they start again

// Heads of length 1, which are as alike as a trained model's are. Unrelated ones would hardly correct each other.
Tensor unit_heads(Operands& in, int64_t rows, int64_t heads, int64_t size) {
    Values values = noise(in.random(), std::min(rows * heads, distinct_heads) * size, 1, 0.5);
    for (auto head = values.begin(); head != values.end(); head += size) {
        const float length = std::sqrt(std::inner_product(head, head + size, head, 1e-6F));
        std::for_each(head, head + size, [&](float& value) { value /= length; });
    }
    return in.given(rows, heads * size, {}, values);
}

// The first head remembers many chunks, the second part of one, and the third a few tokens; and so on in turn.
Tensor delta_gates_of(Operands& in, int64_t rows, int64_t heads) {
    const Random random = in.random();
    const auto gate = [&](int64_t i) {
        const int64_t column = i % (2 * heads);
        return -random.uniform(i) * (column >= heads ? 2 : std::array{0.005, 0.1, 2.0}[column % 3]);
    };
    return in.given(rows, 2 * heads, flat_fp32, tabulate(std::min(rows, distinct_heads) * 2 * heads, gate));
}

}  // namespace

void Cases::gate(int64_t rows, int64_t width, bool shared) {
    const int64_t gates = shared ? 1 : width;
    const std::string sizes = shape(rows, width) + when(shared, ", shared");
    declare("gate", sizes, [=](Operands& in) {
        return Call(GateForward{in.output(rows, width), in.input(rows, width), in.input(rows, gates, {}, 3)});
    });
    declare("gate_backward", sizes, [=](Operands& in) {
        const Tensor dy = in.input(rows, width);
        return Call(GateBackward{shared ? in.output(rows, width) : dy, in.output(rows, gates), dy,
                                 in.input(rows, width), in.input(rows, gates, {}, 3)},
                    sum_of(width / gates));
    });
}

void Cases::conv(const std::vector<int64_t>& lengths, int64_t width, int64_t taps) {
    const int64_t rows = total(lengths);
    const std::string sizes = fmt::format("{} in {}, {} x {}", rows, lengths.size(), width, taps);
    const auto weight = [=](Operands& in) { return in.input(width, taps, vector, 0.5); };
    declare("conv", sizes, [=](Operands& in) {
        return Call(ConvForward{in.output(rows, width), in.input(rows, width), weight(in), offsets_of(in, lengths)});
    });
    declare("conv_backward", sizes, [=](Operands& in) {
        return Call(ConvBackward{in.output(rows, width), in.input(width, taps, vector_fp32), in.input(rows, width),
                                 in.input(rows, width), weight(in), offsets_of(in, lengths)},
                    {sum_of(rows).fp32_roundings});
    });
}

void Cases::head_norm(int64_t rows, int64_t heads, int64_t size, bool gated) {
    const int64_t width = heads * size;
    const std::string sizes = fmt::format("{} x {} x {}{}", rows, heads, size, when(gated, ", gated"));
    const auto inputs = [=](Operands& in) {
        return HeadNormInputs{in.input(rows, width, {}, 2, 0.5),
                              gated ? in.input(size, 1, vector, 0.25, 1) : Tensor(),
                              gated ? in.input(rows, width, {}, 2) : Tensor(),
                              size,
                              eps,
                              0.75F};
    };
    declare("head_norm", sizes, [=](Operands& in) {
        return Call(HeadNormForward{in.output(rows, width), inputs(in)});
    });
    declare("head_norm_backward", sizes, [=](Operands& in) {
        const Tensor dy = in.input(rows, width);
        return Call(HeadNormBackward{dy, gated ? in.input(size, 1, vector_fp32) : Tensor(),
                                     gated ? in.output(rows, width) : Tensor(), dy, inputs(in)},
                    {sum_of(rows * heads).fp32_roundings});
    });
}

void Cases::delta_gates(int64_t rows, int64_t heads, double deviation) {
    const auto forward = [=](Operands& in) {
        return DeltaGatesForward{in.output(rows, 2 * heads, flat_fp32), in.input(rows, heads, {}, deviation),
                                 in.input(rows, heads, {}, deviation), in.input(heads, 1, vector),
                                 in.input(heads, 1, vector)};
    };
    declare("delta_gates", shape(rows, heads), [=](Operands& in) { return Call(forward(in)); });
    declare("delta_gates_backward", shape(rows, heads), [=](Operands& in) {
        return Call(DeltaGatesBackward{in.output(rows, heads), in.output(rows, heads), in.input(heads, 1, vector_fp32),
                                       in.input(heads, 1, vector_fp32), in.input(rows, 2 * heads, flat_fp32),
                                       in.prepare(forward(in))},
                    sum_of(rows));
    });
}

void Cases::delta_rule(const std::vector<int64_t>& lengths, DeltaHeads heads, bool carried) {
    const int64_t rows = total(lengths), key_width = heads.key * heads.key_size,
                  value_width = heads.value * heads.value_size;
    const std::string sizes = fmt::format("{} in {}, {} x {}, {} x {}{}", rows, lengths.size(), heads.key,
                                          heads.key_size, heads.value, heads.value_size, when(carried, ", carried"));
    const auto forward = [=](Operands& in) {
        const DeltaRuleInputs inputs{unit_heads(in, rows, heads.key, heads.key_size),
                                     unit_heads(in, rows, heads.key, heads.key_size),
                                     in.input(rows, value_width),
                                     delta_gates_of(in, rows, heads.value),
                                     offsets_of(in, lengths),
                                     heads.key};
        const int64_t state_rows = inputs.state_rows();
        // The spare slots of the states are not written, so they start as numbers.
        return DeltaRuleForward{
            in.output(rows, value_width),
            in.given(inputs.chunk_slots() * state_rows, heads.value_size, matrix, Values(4093, 0.25F)),
            carried ? in.input(inputs.sequences() * state_rows, heads.value_size, matrix_fp32) : Tensor(), inputs};
    };
    // c's absolute error is the relative one of its exponentials. Tensor cores take W, P, U and the state in bf16, and
    // what they make of them reaches the fp32 results too. Where keys are alike, W cancels most of the terms that it
    // adds up, and none of their roundings.
    const auto tolerance = [](const Operands& in, double bf16_roundings) {
        return Tolerance{.fp32_roundings = 512,
                         .bf16_roundings = bf16_roundings,
                         .least_typical = 0,
                         .fp32_from_bf16 = in.dtype() == DType::bf16};
    };
    declare("delta_rule", sizes, [=](Operands& in) { return Call(forward(in), tolerance(in, 32)); });
    if (carried) return;
    declare("delta_rule_backward", sizes, [=](Operands& in) {
        const DeltaRuleForward done = in.prepare(forward(in));
        return Call(DeltaRuleBackward{in.output(rows, key_width), in.output(rows, key_width),
                                      in.output(rows, value_width), in.output(rows, 2 * heads.value, flat_fp32),
                                      in.input(rows, value_width), done.states, done.in},
                    tolerance(in, 64));
    });
}

}  // namespace titanite::bench
