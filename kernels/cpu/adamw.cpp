// A thread takes a range of elements. Memory bandwidth is the limit.
#include "kernels/adamw.h"

#include <cmath>
#include <numeric>

#include "kernels/cpu/math.h"
#include "kernels/cpu/runs.h"

namespace titanite {

void SumSquares::cpu() const {
    const float* values = x.data<float>();
    *out.data<float>() = static_cast<float>(cpu::parallel_sum(
        x.size(), [&](int64_t first, int64_t count) { return cpu::dot(values + first, values + first, count); }));
}

void ClipFactor::cpu() const {
    const float* last = squares.data<float>() + squares.size() - 1;
    const double norm = std::sqrt(std::accumulate<const float*>(squares.data<float>(), last, 0.0));
    const double factor = limit > 0 ? std::min(1.0, limit / (norm + 1e-6)) : 1;
    *out.data<float>() = std::isfinite(norm + *last) ? static_cast<float>(factor) : NAN;
}

void AdamW::cpu() const {
    const float factor = *clip.data<float>();
    if (std::isnan(factor)) return;
    cpu::parallel_runs(master.size(), [&](int64_t first, int64_t count) {
        float* weight = master.data<float>() + first;
        float* mean = m.data<float>() + first;
        float* square = v.data<float>() + first;
        const float* grad = gradient.data<float>() + first;
        const AdamCoefficients c = coefficients;
        const auto update = [=](int64_t i) {
            const float g = factor * grad[i];
            mean[i] += c.one_minus_beta1 * (g - mean[i]);
            square[i] += c.one_minus_beta2 * (g * g - square[i]);
            return weight[i] =
                       c.decay * weight[i] - c.step_size * mean[i] / (c.correction * std::sqrt(square[i]) + c.eps);
        };
        if (!rounded) {
#pragma omp simd
            for (int64_t i = 0; i < count; i++) update(i);
            return;
        }
        Bf16* copy = rounded.data<Bf16>() + first;
#pragma omp simd
        for (int64_t i = 0; i < count; i++) copy[i] = narrow<Bf16>(update(i));
    });
}

}  // namespace titanite
