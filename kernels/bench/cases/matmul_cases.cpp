// The cases of matmul.h and lora_matmul.h.
#include "kernels/bench/cases/common.h"
#include "kernels/lora_matmul.h"

namespace titanite::bench {
namespace {

// Tensor cores cut their running sum short rather than round it, so their errors add up instead of walking.
Tolerance matmul_tolerance(const Operands& in, int64_t depth) {
    Tolerance tolerance = sum_of(depth);
    if (in.dtype() == DType::bf16) tolerance.fp32_roundings += depth / 4.0;
    return tolerance;
}

}  // namespace

void Cases::linear(int64_t rows, int64_t inputs, int64_t outputs, bool bias, bool fp32_result) {
    const std::string sizes = fmt::format("{} x {} -> {}", rows, inputs, outputs);
    declare("matmul", "y: " + sizes + when(bias, ", bias") + when(fp32_result, ", to fp32"), [=](Operands& in) {
        const Form result = fp32_result ? Form{DType::fp32} : Form{};
        Tolerance tolerance = matmul_tolerance(in, inputs);
        if (bias) tolerance.bf16_roundings = 2;  // a library may round the matmul before it adds the bias
        return Call(Matmul{in.output(rows, outputs, result), in.input(rows, inputs), in.input(outputs, inputs, matrix),
                           MatmulForm::a_bt, bias ? in.input(outputs, 1, vector, std::sqrt(inputs)) : Tensor()},
                    tolerance);
    });
    declare("matmul", "dx: " + sizes, [=](Operands& in) {
        return Call(Matmul{in.output(rows, inputs), in.input(rows, outputs), in.input(outputs, inputs, matrix),
                           MatmulForm::a_b},
                    matmul_tolerance(in, outputs));
    });
    for (const bool add : {false, true}) {
        declare("matmul", (add ? "dw +=: " : "dw: ") + sizes, [=](Operands& in) {
            const Tensor dw = add ? in.input(outputs, inputs, matrix_fp32) : in.output(outputs, inputs, matrix_fp32);
            return Call(Matmul{dw, in.input(rows, outputs), in.input(rows, inputs), MatmulForm::at_b, {}, 1, add},
                        matmul_tolerance(in, rows));
        });
    }
}

void Cases::low_rank(int64_t rows, int64_t rank, int64_t width) {
    const std::string sizes = fmt::format("{} x {}, rank {}", rows, width, rank);
    declare("matmul", "scaled: " + sizes, [=](Operands& in) {
        return Call(Matmul{in.output(rows, rank),
                           in.input(rows, width),
                           in.input(width, rank, matrix),
                           MatmulForm::a_b,
                           {},
                           0.75F},
                    matmul_tolerance(in, width));
    });
    declare("matmul", "added: " + sizes, [=](Operands& in) {
        Tolerance tolerance = matmul_tolerance(in, rank + 1);
        tolerance.bf16_roundings = 2;  // a library may round the matmul before it adds
        return Call(Matmul{in.input(rows, width),
                           in.input(rows, rank),
                           in.input(width, rank, matrix),
                           MatmulForm::a_bt,
                           {},
                           1,
                           true},
                    tolerance);
    });
    // As deep as one of the three modules is wide.
    const int64_t depth = divide_up(width, 3);
    const auto two_matmuls = [=](const Operands& in) {
        Tolerance tolerance = matmul_tolerance(in, depth + rank);
        tolerance.bf16_roundings = 4;  // on a GPU, the first is rounded before the second is added
        return tolerance;
    };
    for (const bool all : {true, false}) {
        declare("lora_matmul", "y: " + sizes + when(!all, ", some outputs, bias"), [=](Operands& in) {
            LoraMatmul op{{in.output(rows, width), in.input(rows, depth), in.input(width, depth, matrix),
                           MatmulForm::a_bt, all ? Tensor() : in.input(width, 1, vector)},
                          {in.input(rows, 3 * rank)}};
            for (int module = 0; module < 3; module += all ? 1 : 2) {
                const Extent outputs = Cuts::even(width, 3)[module];
                op.terms.list.push_back(
                    {in.input(outputs.count, rank, matrix), outputs, {module * rank, rank}, 0.5F + 0.25F * module});
            }
            return Call(op, two_matmuls(in));
        });
        declare("lora_matmul", (all ? "dx: " : "dx +=: ") + sizes, [=](Operands& in) {
            const Tensor dx = all ? in.output(rows, width) : in.input(rows, width);
            const Matmul frozen{dx,  in.input(rows, depth), in.input(depth, width, matrix), MatmulForm::a_b, {}, 1,
                                !all};
            const LoraTerms terms{in.input(rows, rank), {{in.input(rank, width, matrix), {0, width}, {0, rank}, 1}}};
            return Call(LoraMatmul{frozen, terms}, two_matmuls(in));
        });
    }
}

void Cases::grouped_linear(const std::vector<int64_t>& counts, int64_t inputs, int64_t outputs) {
    const int64_t rows = total(counts);
    const int64_t stacked = std::ssize(counts) * outputs;
    const std::string sizes = fmt::format("{} x {} -> {}, {} experts", rows, inputs, outputs, counts.size());
    const auto offsets = [=](Operands& in) {
        std::vector<int64_t> owned = counts;
        owned[0] += in.rows_before();
        return offsets_of(in, owned);
    };
    declare("grouped_matmul", "y: " + sizes, [=](Operands& in) {
        return Call(GroupedMatmul{in.output(rows, outputs), in.input(rows, inputs), in.input(stacked, inputs, matrix),
                                  MatmulForm::a_bt, offsets(in)},
                    matmul_tolerance(in, inputs));
    });
    declare("grouped_matmul", "dx: " + sizes, [=](Operands& in) {
        return Call(GroupedMatmul{in.output(rows, inputs), in.input(rows, outputs), in.input(stacked, inputs, matrix),
                                  MatmulForm::a_b, offsets(in)},
                    matmul_tolerance(in, outputs));
    });
    for (const bool add : {false, true}) {
        declare("grouped_matmul", (add ? "dw +=: " : "dw: ") + sizes, [=](Operands& in) {
            const Tensor dw = add ? in.input(stacked, inputs, matrix_fp32) : in.output(stacked, inputs, matrix_fp32);
            return Call(
                GroupedMatmul{dw, in.input(rows, outputs), in.input(rows, inputs), MatmulForm::at_b, offsets(in), add},
                matmul_tolerance(in, *std::max_element(counts.begin(), counts.end())));
        });
    }
}

void Cases::grouped_low_rank(const std::vector<int64_t>& counts, int64_t rank, int64_t width) {
    const int64_t rows = total(counts);
    const int64_t experts = std::ssize(counts);
    const std::string sizes = fmt::format("{} x {}, rank {}, {} experts", rows, width, rank, experts);
    for (const MatmulForm form : {MatmulForm::a_bt, MatmulForm::a_b}) {
        const bool is_forward = form == MatmulForm::a_bt;
        const auto stack = [=](Operands& in, int64_t from, int64_t to) {
            return is_forward ? in.input(experts * to, from, matrix) : in.input(experts * from, to, matrix);
        };
        declare("grouped_matmul", (is_forward ? "u, scaled: " : "du, scaled: ") + sizes, [=](Operands& in) {
            return Call(GroupedMatmul{in.output(rows, rank), in.input(rows, width), stack(in, width, rank), form,
                                      offsets_of(in, counts), false, 0, 0.75F},
                        matmul_tolerance(in, width));
        });
        declare("grouped_matmul", (is_forward ? "y +=: " : "dx +=: ") + sizes, [=](Operands& in) {
            return Call(GroupedMatmul{in.input(rows, width), in.input(rows, rank), stack(in, rank, width), form,
                                      offsets_of(in, counts), true},
                        matmul_tolerance(in, rank + 1));
        });
    }
}

}  // namespace titanite::bench
