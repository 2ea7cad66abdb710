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
        const auto add = [](T* sum, const T* left, const T* right, int64_t count) {
#pragma omp simd
            for (int64_t i = 0; i < count; i++) sum[i] = narrow<T>(widen(left[i]) + widen(right[i]));
        };
        if (out.contiguous() && a.contiguous() && b.contiguous()) {
            cpu::parallel_ranges(out.size(), 1, [&](int64_t first, int64_t end) {
                add(out.data<T>() + first, a.data<T>() + first, b.data<T>() + first, end - first);
            });
        } else {
            cpu::parallel_rows(out.rows(), out.columns(),
                               [&](int64_t t) { add(out.row<T>(t), a.row<T>(t), b.row<T>(t), out.columns()); });
        }
    });
}

void SumParts::cpu() const {
    constexpr int64_t piece = 1024;  // its sums stay in cache
    const int64_t count = part_count();
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(divide_up(out.size(), piece), count * piece, [&](int64_t index) {
            const int64_t first = index * piece;
            const int64_t length = std::min(piece, out.size() - first);
            float sums[piece] = {};
            for (int64_t part = 0; part < count; part++)
                cpu::add_scaled(sums, parts.data<T>() + part * out.size() + first, 1, length);
            cpu::convert(out.data<T>() + first, sums, length);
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
