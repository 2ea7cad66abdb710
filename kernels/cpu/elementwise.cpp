// A thread takes a range of elements or rows. Memory bandwidth limits all of these.
#include "kernels/elementwise.h"

#include <cstring>

#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"

namespace titanite {

void Zero::cpu() const {
    cpu::parallel_ranges(out.bytes(), 1,
                         [&](int64_t first, int64_t end) { std::memset(out.address() + first, 0, end - first); });
}

void Copy::cpu() const {
    with_float_type(out.dtype(), [&]<class Out>(Out) {
        with_float_type(x.dtype(), [&]<class In>(In) {
            if (out.contiguous() && x.contiguous()) {
                cpu::parallel_ranges(x.size(), 1, [&](int64_t first, int64_t end) {
                    cpu::convert(out.data<Out>() + first, x.data<In>() + first, end - first);
                });
            } else {
                cpu::parallel_rows(x.rows(), x.columns(),
                                   [&](int64_t t) { cpu::convert(out.row<Out>(t), x.row<In>(t), x.columns()); });
            }
        });
    });
}

void Add::cpu() const {
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_ranges(out.size(), 1, [&](int64_t first, int64_t end) {
            T* sum = out.data<T>();
            const T* left = a.data<T>();
            const T* right = b.data<T>();
#pragma omp simd
            for (int64_t i = first; i < end; i++) sum[i] = narrow<T>(widen(left[i]) + widen(right[i]));
        });
    });
}

void AddRowSum::cpu() const {
    const int64_t width = x.columns();
    with_float_type(x.dtype(), [&]<class T>(T) {
        const float* totals = cpu::parallel_row_sums(
            x.rows(), width, width, [&](int64_t t, float* sums) { cpu::add_scaled(sums, x.row<T>(t), 1, width); });
        cpu::add_scaled(out.data<float>(), totals, 1, width);
    });
}

}  // namespace titanite
