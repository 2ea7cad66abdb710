// A thread takes a range of elements. Memory bandwidth is the limit.
#include "kernels/adagrad.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/runs.h"

namespace titanite {

void Adagrad::cpu() const {
    const float factor = *clip.data<float>();
    if (std::isnan(factor)) return;
    cpu::parallel_runs(master.size(), [&](int64_t first, int64_t count) {
        float* weight = master.data<float>() + first;
        float* sum = squares.data<float>() + first;
        const float* grad = gradient.data<float>() + first;
        const AdagradCoefficients c = coefficients;
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            const float g = factor * grad[i] + c.weight_decay * weight[i];
            sum[i] += g * g;
            weight[i] -= c.lr * g / (std::sqrt(sum[i]) + c.eps);
        }
        if (rounded) cpu::convert(rounded.data<Bf16>() + first, weight, count);
    });
}

}  // namespace titanite
