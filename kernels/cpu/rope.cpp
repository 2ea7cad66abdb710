// A thread takes whole tokens, and one head at a time within a token. Memory bandwidth is the limit.
#include "kernels/rope.h"

#include "kernels/cpu/norm_row.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/threads.h"

namespace titanite {
namespace {

// Turns each pair of a head of d forwards (direction 1) or backwards (-1). `out` may be x.
template <class Out, class In>
void rotate(Out* out, const In* x, const float* table, int64_t half, int64_t d, float direction) {
#pragma omp simd
    for (int64_t j = 0; j < half; j++) {
        const float a = widen(x[j]);
        const float b = widen(x[half + j]);
        const float cos = table[j];
        const float sin = direction * table[half + j];
        out[j] = narrow<Out>(a * cos - b * sin);
        out[half + j] = narrow<Out>(b * cos + a * sin);
    }
    cpu::convert(out + 2 * half, x + 2 * half, d - 2 * half);
}

}  // namespace

void RopeTable::cpu() const {
    const int64_t half = frequencies.size();
    cpu::parallel_rows(table.rows(), 32 * half, [&](int64_t t) {
        const int32_t* position = positions.row<int32_t>(t);
        float* row = table.row<float>(t);
        for (int64_t j = 0; j < half; j++) {
            const float angle = static_cast<float>(position[axes.data<int32_t>()[j]]) * frequencies.data<float>()[j];
            row[j] = std::cos(angle);
            row[half + j] = std::sin(angle);
        }
    });
}

void RopeForward::cpu() const {
    const int64_t d = head_size(), half = table.columns() / 2;
    with_float_type(qk.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(qk.rows(), qk.columns(), [&](int64_t t) {
            thread_local cpu::Scratch scratch;
            float* normed = scratch.get(d);
            const float* angles = table.row<float>(t);
            const T* x = qk.row<T>(t);
            T* y = out.row<T>(t);
            for (int64_t head = 0; head * d < qk.columns(); head++, x += d, y += d) {
                cpu::prefetch(x + qk.stride(), d);
                cpu::prefetch(y + out.stride(), d);
                if (!q_weight) {
                    rotate(y, x, angles, half, d, 1);
                    continue;
                }
                const T* weight = (head < query_heads ? q_weight : k_weight).data<T>();
                const float scale = cpu::row_statistics(x, d, eps, false).scale;
#pragma omp simd
                for (int64_t i = 0; i < d; i++) normed[i] = widen(x[i]) * scale * (widen(weight[i]) + offset);
                rotate(y, normed, angles, half, d, 1);
            }
        });
    });
}

void RopeBackward::cpu() const {
    const int64_t d = forward().head_size(), half = table.columns() / 2;
    with_float_type(qk.dtype(), [&]<class T>(T) {
        // The sums are dq_weight, then dk_weight.
        const float* totals = cpu::parallel_row_sums(qk.rows(), qk.columns(), 2 * d, [&](int64_t t, float* sums) {
            thread_local cpu::Scratch scratch;
            float* dnormed = scratch.get(d);
            const float* angles = table.row<float>(t);
            const T* x = qk.row<T>(t);
            T* gradient = dqk.row<T>(t);
            for (int64_t head = 0; head * d < qk.columns(); head++, x += d, gradient += d) {
                if (q_weight) cpu::prefetch(x + qk.stride(), d);
                cpu::prefetch(gradient + dqk.stride(), d);
                if (!q_weight) {
                    rotate(gradient, gradient, angles, half, d, -1);
                    continue;
                }
                const bool is_query = head < query_heads;
                rotate(dnormed, gradient, angles, half, d, -1);
                cpu::norm_row_backward(gradient, is_query ? sums : sums + d, dnormed, x,
                                       (is_query ? q_weight : k_weight).data<T>(), d, eps, false, offset);
            }
        });
        if (!q_weight) return;
        cpu::add_scaled(dq_weight.data<float>(), totals, 1, d);
        cpu::add_scaled(dk_weight.data<float>(), totals + d, 1, d);
    });
}

}  // namespace titanite
