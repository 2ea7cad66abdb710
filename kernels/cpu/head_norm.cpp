// A thread takes whole tokens, and one head at a time within a token. Memory bandwidth is the limit.
#include "kernels/head_norm.h"

#include "kernels/cpu/norm_row.h"
#include "kernels/cpu/threads.h"

namespace titanite {
namespace {

template <class T>
void normalize_head(T* y, const T* x, const T* weight, const T* gate, const HeadNormInputs& in) {
    const int64_t d = in.head_size;
    const float scale = in.scale * cpu::row_statistics(x, d, in.eps, false).scale;
    if (weight == nullptr) {
#pragma omp simd
        for (int64_t i = 0; i < d; i++) y[i] = narrow<T>(widen(x[i]) * scale);
        return;
    }
#pragma omp simd
    for (int64_t i = 0; i < d; i++) {
        const float z = widen(gate[i]);
        y[i] = narrow<T>(widen(x[i]) * scale * widen(weight[i]) * z * cpu::sigmoid(z));
    }
}

// Takes dy back through the gate and the weight, to the normalised head n.
template <class T>
void gate_backward(float* dn, T* dgate, float* dweight, const T* x, float scale, const T* weight, const T* gate,
                   int64_t d) {
#pragma omp simd
    for (int64_t i = 0; i < d; i++) {
        const float n = widen(x[i]) * scale, w = widen(weight[i]), z = widen(gate[i]), s = cpu::sigmoid(z);
        dgate[i] = narrow<T>(dn[i] * n * w * s * (1 + z * (1 - s)));
        dweight[i] += dn[i] * n * z * s;
        dn[i] *= w * z * s;
    }
}

}  // namespace

void HeadNormForward::cpu() const {
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(out.rows(), out.columns(), [&](int64_t t) {
            for (int64_t first = 0; first < out.columns(); first += in.head_size) {
                normalize_head(out.row<T>(t) + first, in.x.row<T>(t) + first, in.weight.data<T>(),
                               in.gate ? in.gate.row<T>(t) + first : nullptr, in);
            }
        });
    });
}

void HeadNormBackward::cpu() const {
    const int64_t d = in.head_size;
    with_float_type(dx.dtype(), [&]<class T>(T) {
        const float* totals = cpu::parallel_row_sums(dx.rows(), dx.columns(), d, [&](int64_t t, float* sums) {
            thread_local cpu::Scratch scratch;
            float* dn = scratch.get(d);
            for (int64_t first = 0; first < dx.columns(); first += d) {
                const T* x = in.x.row<T>(t) + first;
                const float r = cpu::row_statistics(x, d, in.eps, false).scale, scale = r * in.scale;
                cpu::convert(dn, dy.row<T>(t) + first, d);
                if (in.weight) {
                    gate_backward(dn, dgate.row<T>(t) + first, sums, x, scale, in.weight.data<T>(),
                                  in.gate.row<T>(t) + first, d);
                }
                const float along_x = cpu::dot(dn, x, d) * r * r / static_cast<float>(d);
                T* din = dx.row<T>(t) + first;
#pragma omp simd
                for (int64_t i = 0; i < d; i++) din[i] = narrow<T>((dn[i] - widen(x[i]) * along_x) * scale);
            }
        });
        if (dweight) cpu::add_scaled(dweight.data<float>(), totals, 1, d);
    });
}

}  // namespace titanite
