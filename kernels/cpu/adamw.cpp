// A thread takes a range of elements. Memory bandwidth is the limit.
#include "kernels/adamw.h"

#include <cmath>
#include <numeric>

#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"

namespace titanite {
namespace {

constexpr int64_t run_length = 4096;  // short enough for an fp32 sum, and to stay in cache

}  // namespace

void SumSquares::cpu() const {
    const cpu::Ranges ranges(x.size(), 1);
    std::array<double, cpu::Ranges::most> sums{};
    cpu::parallel_for(ranges.size(), [&](int64_t range) {
        double sum = 0;
        for (int64_t first = ranges.first(range); first < ranges.end(range); first += run_length) {
            const float* run = x.data<float>() + first;
            sum += cpu::dot(run, run, std::min(run_length, ranges.end(range) - first));
        }
        sums[range] = sum;
    });
    *out.data<float>() = static_cast<float>(std::accumulate(sums.begin(), sums.end(), 0.0));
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
    cpu::parallel_rows(divide_up(master.size(), run_length), run_length, [&](int64_t run) {
        const int64_t first = run * run_length;
        const int64_t count = std::min(run_length, master.size() - first);
        float* weight = master.data<float>() + first;
        float* mean = m.data<float>() + first;
        float* square = v.data<float>() + first;
        const float* grad = gradient.data<float>() + first;
        const AdamCoefficients c = coefficients;
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            const float g = factor * grad[i];
            mean[i] += c.one_minus_beta1 * (g - mean[i]);
            square[i] += c.one_minus_beta2 * (g * g - square[i]);
            weight[i] = c.decay * weight[i] - c.step_size * mean[i] / (c.correction * std::sqrt(square[i]) + c.eps);
        }
        if (rounded) cpu::convert(rounded.data<Bf16>() + first, weight, count);
    });
}

}  // namespace titanite
