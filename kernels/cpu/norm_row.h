// The arithmetic of normalising one row, which the norms and the q/k norm inside RoPE share. See kernels/norm.h.
#pragma once

#include "kernels/cpu/math.h"

namespace titanite::cpu {

struct RowStatistics {
    float mean;
    float scale;  // 1 / sqrt(variance + eps)
};

template <class T>
RowStatistics row_statistics(const T* x, int64_t width, float eps, bool centred) {
    const float mean = centred ? sum(width, [=](int64_t i) { return widen(x[i]); }) / width : 0.0F;
    const float squares = sum(width, [=](int64_t i) { return (widen(x[i]) - mean) * (widen(x[i]) - mean); });
    return {mean, 1 / std::sqrt(squares / width + eps)};
}

// Writes dx, which may be dy, and adds this row's part to dweight.
template <class T, class Dx, class Dy>
void norm_row_backward(Dx* dx, float* dweight, const Dy* dy, const T* x, const T* weight, int64_t width, float eps,
                       bool centred, float offset) {
    const RowStatistics row = row_statistics(x, width, eps, centred);
    const auto n = [=](int64_t i) { return (widen(x[i]) - row.mean) * row.scale; };
    const auto g = [=](int64_t i) { return widen(dy[i]) * (widen(weight[i]) + offset); };
    const float mean_g = centred ? sum(width, g) / width : 0.0F;
    const float mean_gn = sum(width, [=](int64_t i) { return g(i) * n(i); }) / width;
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        dweight[i] += widen(dy[i]) * n(i);
        dx[i] = narrow<Dx>((g(i) - mean_g - n(i) * mean_gn) * row.scale);
    }
}

}  // namespace titanite::cpu
