// A thread takes whole rows. Memory bandwidth is the limit.
#include "kernels/gate.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"

namespace titanite {
namespace {

template <class T>
void scale_row(T* out, const T* x, float factor, int64_t width) {
#pragma omp simd
    for (int64_t i = 0; i < width; i++) out[i] = narrow<T>(widen(x[i]) * factor);
}

}  // namespace

void GateForward::cpu() const {
    const int64_t width = x.columns();
    with_float_type(x.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(x.rows(), 2 * width, [&](int64_t t) {
            const T *in = x.row<T>(t), *g = gate.row<T>(t);
            T* y = out.row<T>(t);
            if (is_shared()) return scale_row(y, in, cpu::sigmoid(widen(*g)), width);
#pragma omp simd
            for (int64_t i = 0; i < width; i++) y[i] = narrow<T>(widen(in[i]) * cpu::sigmoid(widen(g[i])));
        });
    });
}

void GateBackward::cpu() const {
    const int64_t width = x.columns();
    with_float_type(x.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(x.rows(), 2 * width, [&](int64_t t) {
            const T *in = x.row<T>(t), *g = gate.row<T>(t), *dout = dy.row<T>(t);
            T *din = dx.row<T>(t), *dg = dgate.row<T>(t);
            if (is_shared()) {
                const float s = cpu::sigmoid(widen(*g));
                *dg = narrow<T>(cpu::dot(dout, in, width) * s * (1 - s));
                return scale_row(din, dout, s, width);
            }
#pragma omp simd
            for (int64_t i = 0; i < width; i++) {
                const float s = cpu::sigmoid(widen(g[i]));
                const float through = widen(dout[i]) * s;
                dg[i] = narrow<T>(through * widen(in[i]) * (1 - s));
                din[i] = narrow<T>(through);
            }
        });
    });
}

}  // namespace titanite
