// A thread takes whole rows, which stay in cache between the three passes. The exponentials are the limit.
#include "kernels/cross_entropy.h"

#include <limits>

#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"

namespace titanite {
namespace {

template <class T>
float largest(const T* x, int64_t count) {
    float top = -std::numeric_limits<float>::infinity();
#pragma omp simd reduction(max : top)
    for (int64_t i = 0; i < count; i++) top = widen(x[i]) > top ? widen(x[i]) : top;
    return top;
}

}  // namespace

void CrossEntropy::cpu() const {
    const int64_t words = logits.columns();
    with_float_type(logits.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(logits.rows(), 4 * words, [&](int64_t t) {
            T* x = logits.row<T>(t);
            const int32_t target = targets.data<int32_t>()[t];
            const float before = largest(x, target);
            const float top = std::max(before, largest(x + target, words - target));

            thread_local cpu::Scratch scratch;
            float* exps = scratch.get(words);
            double total = 0;  // of short fp32 sums, so that a large vocabulary costs no precision
            for (int64_t first = 0; first < words; first += 1024) {
                total += cpu::sum(std::min<int64_t>(1024, words - first), [=](int64_t i) {
                    return exps[first + i] = cpu::fast_exp(widen(x[first + i]) - top);
                });
            }
            scores.row<float>(t)[0] = static_cast<float>(std::log(total) + (top - widen(x[target])));
            scores.row<float>(t)[1] = widen(x[target]) == top && before < top ? 1 : 0;
            if (gradient_scale == 0) return;

            const auto scale = static_cast<float>(gradient_scale / total);
#pragma omp simd
            for (int64_t i = 0; i < words; i++) x[i] = narrow<T>(scale * exps[i]);
            x[target] = narrow<T>(static_cast<float>(gradient_scale * (exps[target] / total - 1)));
        });
    });
}

}  // namespace titanite
