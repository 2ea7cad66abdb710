// A thread takes a range of elements. Memory bandwidth is the limit.
#include "kernels/muon.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/runs.h"

namespace titanite {

void MuonMomentum::cpu() const {
    const float factor = *clip.data<float>();
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_runs(out.size(), [&](int64_t first, int64_t count) {
            T* ahead = out.data<T>() + first;
            if (std::isnan(factor)) return std::fill(ahead, ahead + count, narrow<T>(0));
            float* mean = momentum.data<float>() + first;
            const float* grad = gradient.data<float>() + first;
            const float share = rest;
#pragma omp simd
            for (int64_t i = 0; i < count; i++) {
                const float g = factor * grad[i];
                mean[i] += share * (g - mean[i]);
                ahead[i] = narrow<T>(mean[i] + share * (g - mean[i]));
            }
        });
    });
}

void MuonNormalize::cpu() const {
    with_float_type(x.dtype(), [&]<class T>(T) {
        for (int64_t row = 0; row < x.rows(); row++) {
            const T* from = x.row<T>(row);
            T* to = out.row<T>(row);
            const double squares = cpu::parallel_sum(
                x.columns(), [&](int64_t first, int64_t count) { return cpu::dot(from + first, from + first, count); });
            const auto scale = static_cast<float>(1 / std::max<double>(std::sqrt(squares), least_length));
            cpu::parallel_runs(x.columns(), [=](int64_t first, int64_t count) {
#pragma omp simd
                for (int64_t i = first; i < first + count; i++) to[i] = narrow<T>(scale * widen(from[i]));
            });
        }
    });
}

void MuonPolynomial::cpu() const {
    const int64_t side = x.columns();
    with_float_type(x.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(x.rows(), side, [&](int64_t row) {
            T* to = out.row<T>(row);
            const T* from = x.row<T>(row);
            const Coefficients k = coefficients;
            const auto terms = [=](int64_t i) { return k.b * widen(from[i]) + k.c * widen(to[i]); };
            const float diagonal = k.a + terms(row % side);
#pragma omp simd
            for (int64_t i = 0; i < side; i++) to[i] = narrow<T>(terms(i));
            to[row % side] = narrow<T>(diagonal);
        });
    });
}

void MuonStep::cpu() const {
    if (std::isnan(*clip.data<float>())) return;
    with_float_type(direction.dtype(), [&]<class T>(T) {
        cpu::parallel_runs(master.size(), [&](int64_t first, int64_t count) {
            float* weight = master.data<float>() + first;
            const T* along = direction.data<T>() + first;
            const float kept = decay, length = step_size;
#pragma omp simd
            for (int64_t i = 0; i < count; i++) weight[i] = kept * weight[i] - length * widen(along[i]);
            if (rounded) cpu::convert(rounded.data<Bf16>() + first, weight, count);
        });
    });
}

}  // namespace titanite
