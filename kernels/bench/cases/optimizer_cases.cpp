// The cases of adamw.h, adagrad.h and muon.h. Each coefficient moves the result by far more than the tolerance, as
// those of a real step would not.
#include "kernels/adagrad.h"
#include "kernels/adamw.h"
#include "kernels/bench/cases/common.h"
#include "kernels/muon.h"

namespace titanite::bench {

void Cases::optimizer(int64_t count) {
    const std::string sizes = std::to_string(count);
    const auto state = [=](Operands& in, double deviation = 1, double mean = 0) {
        return in.input(count, 1, flat_fp32, deviation, mean);
    };
    const auto rounded = [=](Operands& in) {
        return in.dtype() == DType::bf16 ? in.output(count, 1, {DType::bf16, true}) : Tensor();
    };
    const auto clip = [](Operands& in) { return in.given(1, 1, vector_fp32, {0.5F}); };

    declare("sum_squares", sizes, [=](Operands& in) {
        return Call(SumSquares{in.output(1, 1, vector_fp32), state(in)});
    });
    declare("clip_factor", "70", [=](Operands& in) {
        return Call(ClipFactor{in.output(1, 1, vector_fp32), in.given(70, 1, vector_fp32, {0.5F, 3, 0}), 2});
    });
    declare("adamw", sizes, [=](Operands& in) {
        const AdamCoefficients coefficients{0.1F, 0.05F, eps, 0.1F, 1.5F, 0.99F};
        return Call(AdamW{state(in), state(in), state(in, 0.25, 1), state(in), rounded(in), clip(in), coefficients});
    });
    declare("adagrad", sizes, [=](Operands& in) {
        return Call(Adagrad{state(in), state(in, 0.25, 1), state(in), rounded(in), clip(in), {0.1F, eps, 0.1F}});
    });
    declare("muon_momentum", sizes, [=](Operands& in) {
        return Call(MuonMomentum{in.output(count, 1, flat), state(in), state(in), clip(in), 0.1F});
    });
    declare("muon_step", sizes, [=](Operands& in) {
        return Call(MuonStep{state(in), rounded(in), in.input(count, 1, flat), clip(in), 0.1F, 0.99F});
    });
}

void Cases::newton_schulz(int64_t count, int64_t rows, int64_t columns, double deviation) {
    const std::string sizes = fmt::format("{} of {}", count, shape(rows, columns));
    declare("muon_normalize", sizes, [=](Operands& in) {
        const int64_t size = rows * columns;
        return Call(MuonNormalize{in.output(count, size, matrix), in.input(count, size, matrix, deviation)},
                    {.least_typical = 0});
    });
    declare("muon_polynomial", sizes, [=](Operands& in) {
        const int64_t side = std::min(rows, columns);
        return Call(MuonPolynomial{
            in.input(count * side, side, matrix), in.input(count * side, side, matrix), {3.5F, -4.75F, 2}});
    });
}

}  // namespace titanite::bench
