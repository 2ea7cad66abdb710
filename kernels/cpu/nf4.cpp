// A thread takes a range of rows. Looking up the levels is the limit.
#include "kernels/nf4.h"

#include <cmath>

#include "kernels/cpu/threads.h"

namespace titanite {

// As in bitsandbytes, a weight is multiplied by the scale's reciprocal, and one that falls midway takes the lower
// level.
float quantize_nf4(std::span<uint8_t> codes, std::span<const float> block) {
    float weights[nf4_block] = {};
    std::ranges::copy(block, weights);
    float scale = 0;
#pragma omp simd reduction(max : scale)
    for (int i = 0; i < nf4_block; i++) scale = std::max(scale, std::abs(weights[i]));  // NOLINT(*-loop-convert)
    const float reciprocal = 1 / std::max(scale, 1e-38F);
    int32_t below[nf4_block] = {};
    for (int level = 0; level < 15; level++) {
        const float midpoint = (nf4_levels.of[level] + nf4_levels.of[level + 1]) / 2;
        for (int i = 0; i < nf4_block; i++) below[i] += weights[i] * reciprocal > midpoint ? 1 : 0;
    }
    std::copy_n(below, codes.size(), codes.begin());
    return scale;
}

void Dequantize::cpu() const {
    const int shift = std::countr_zero(static_cast<uint64_t>(run()));
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(out.rows(), out.columns(), [&](int64_t row) {
            T* to = out.row<T>(row);
            for (int64_t i = first + row * stride, end = i + out.columns(); i < end;) {
                const int32_t* words = codes.row<int32_t>(i / nf4_block);
                const float* scale = scales.row<float>(i / nf4_block);
                float values[nf4_block];
                for (int word = 0; word < nf4_words; word++) {
#pragma omp simd
                    for (int j = 0; j < nf4_per_word; j++)
                        values[word * nf4_per_word + j] = nf4_levels.of[words[word] >> 4 * j & 15];
                }
                const int64_t start = i % nf4_block;
                const int64_t count = std::min(nf4_block - start, end - i);
                if (count == nf4_block && run() == nf4_block) {
                    for (int j = 0; j < nf4_block; j++) to[j] = narrow<T>(values[j] * *scale);
                } else {
                    for (int j = 0; j < count; j++) to[j] = narrow<T>(values[start + j] * scale[(start + j) >> shift]);
                }
                to += count;
                i += count;
            }
        });
    });
}

}  // namespace titanite
