// The cases of nf4.h.
#include "kernels/bench/cases/common.h"
#include "kernels/nf4.h"

namespace titanite::bench {

void Cases::dequantize(int64_t rows, int64_t width, int64_t run, int64_t skipped) {
    declare("dequantize", fmt::format("{}, a scale for {}, skipping {}", shape(rows, width), run, skipped),
            [=](Operands& in) {
                const int64_t blocks = divide_up(rows * (width + skipped), nf4_block);
                // A float holds only 24 of a word's bits, so those lie higher in some words than in others.
                const Values words = tabulate(1021, [random = in.random()](int64_t i) {
                    return static_cast<int32_t>((random.bits(i) & 0xffffff) << i % 3 * 4);
                });
                return Call(Dequantize{in.output(rows, width, {in.dtype(), false, false}),
                                       in.given(blocks, nf4_words, {DType::int32, false, false}, words),
                                       in.input(blocks, nf4_block / run, matrix_fp32), skipped, width + skipped},
                            exact);
            });
}

}  // namespace titanite::bench
