// A thread takes whole rows. A row stays in cache between its passes, so memory bandwidth is the limit.
#include "kernels/norm.h"

#include "kernels/cpu/norm_row.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/threads.h"

namespace titanite {

void NormForward::cpu() const {
    const int64_t width = x.columns();
    with_float_type(x.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(x.rows(), width, [&](int64_t t) {
            cpu::prefetch_row(t + 1, x, residual, out);
            T* in = x.row<T>(t);
            if (residual) cpu::add_scaled(in, residual.row<T>(t), 1, width);
            const cpu::RowStatistics row = cpu::row_statistics(in, width, eps, bool(bias));
            T* y = out.row<T>(t);
            const T* w = weight.data<T>();
            const auto scaled = [=, plus = offset](int64_t i) {
                return (widen(in[i]) - row.mean) * row.scale * (widen(w[i]) + plus);
            };
            const T* b = bias.data<T>();
            if (b == nullptr) {
#pragma omp simd
                for (int64_t i = 0; i < width; i++) y[i] = narrow<T>(scaled(i));
                return;
            }
#pragma omp simd
            for (int64_t i = 0; i < width; i++) y[i] = narrow<T>(scaled(i) + widen(b[i]));
        });
    });
}

void NormBackward::cpu() const {
    const int64_t width = x.columns();
    with_float_type(x.dtype(), [&]<class T>(T) {
        // The sums are dweight, then dbias.
        const float* totals = cpu::parallel_row_sums(x.rows(), width, 2 * width, [&](int64_t t, float* sums) {
            cpu::prefetch_row(t + 1, x, dy, dskip, dx);
            thread_local cpu::Scratch scratch;
            float* row = scratch.get(width);
            cpu::norm_row_backward(row, sums, dy.row<T>(t), x.row<T>(t), weight.data<T>(), width, eps, bool(dbias),
                                   offset);
            if (dbias) cpu::add_scaled(sums + width, dy.row<T>(t), 1, width);
            if (dskip) cpu::add_scaled(row, dskip.row<T>(t), 1, width);
            cpu::convert(dx.row<T>(t), row, width);
        });
        cpu::add_scaled(dweight.data<float>(), totals, 1, width);
        if (dbias) cpu::add_scaled(dbias.data<float>(), totals + width, 1, width);
    });
}

}  // namespace titanite
