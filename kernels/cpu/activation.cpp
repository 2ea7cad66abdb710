// A thread takes whole rows. The exponential costs about as much as the memory traffic.
#include "kernels/activation.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"

namespace titanite {
namespace {

struct Cdf {
    float value;
    float slope;
};

// The tail is formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7 and, unlike std::erf, vectorises.
struct ErfCdf {
    Cdf operator()(float x) const {
        const float bell = cpu::fast_exp(-0.5F * x * x);
        const float t = 1 / (1 + 0.231641888F * std::abs(x));
        const float series =
            t * (0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
        const float tail = 0.5F * series * bell;
        return {x < 0 ? tail : 1 - tail, 0.398942280F * bell};
    }
};

// (1 + tanh(u)) / 2 is sigmoid(2 u).
struct TanhCdf {
    Cdf operator()(float x) const {
        constexpr float linear = 2 * 0.797884561F;
        constexpr float cubic = linear * 0.044715F;
        const float s = cpu::sigmoid(x * (linear + cubic * x * x));
        return {s, s * (1 - s) * (linear + 3 * cubic * x * x)};
    }
};

// Calls body(T{}, cdf) with both as compile-time choices.
template <class Body>
void with_cdf(DType dtype, Gelu form, const Body& body) {
    with_float_type(dtype, [&](auto zero) { form == Gelu::erf ? body(zero, ErfCdf{}) : body(zero, TanhCdf{}); });
}

}  // namespace

void SwigluForward::cpu() const {
    const int64_t width = out.columns();
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(out.rows(), 2 * width, [&](int64_t t) {
            const T* gate = gate_up.row<T>(t);
            const T* up = gate + width;
            T* y = out.row<T>(t);
#pragma omp simd
            for (int64_t i = 0; i < width; i++)
                y[i] = narrow<T>(widen(gate[i]) * cpu::sigmoid(widen(gate[i])) * widen(up[i]));
        });
    });
}

void SwigluBackward::cpu() const {
    const int64_t width = dy.columns();
    with_float_type(dy.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(dy.rows(), 2 * width, [&](int64_t t) {
            const T* gate = gate_up.row<T>(t);
            const T* up = gate + width;
            const T* dout = dy.row<T>(t);
            T* dgate = dgate_up.row<T>(t);
            T* dup = dgate + width;
#pragma omp simd
            for (int64_t i = 0; i < width; i++) {
                const float g = widen(gate[i]);
                const float s = cpu::sigmoid(g);
                dgate[i] = narrow<T>(widen(dout[i]) * widen(up[i]) * s * (1 + g * (1 - s)));
                dup[i] = narrow<T>(widen(dout[i]) * g * s);
            }
        });
    });
}

void GeluForward::cpu() const {
    const int64_t width = x.columns();
    with_cdf(x.dtype(), form, [&]<class T>(T, auto cdf) {
        cpu::parallel_rows(x.rows(), 2 * width, [&](int64_t t) {
            const T* in = x.row<T>(t);
            T* y = out.row<T>(t);
#pragma omp simd
            for (int64_t i = 0; i < width; i++) y[i] = narrow<T>(widen(in[i]) * cdf(widen(in[i])).value);
        });
    });
}

void GeluBackward::cpu() const {
    const int64_t width = x.columns();
    with_cdf(x.dtype(), form, [&]<class T>(T, auto cdf) {
        const auto derivative = [cdf](float value) {
            const Cdf at = cdf(value);
            return at.value + value * at.slope;
        };
        cpu::parallel_rows(x.rows(), 2 * width, [&](int64_t t) {
            const T* in = x.row<T>(t);
            const T* dout = dy.row<T>(t);
            T* din = dx.row<T>(t);
#pragma omp simd
            for (int64_t i = 0; i < width; i++) din[i] = narrow<T>(widen(dout[i]) * derivative(widen(in[i])));
        });
    });
}

}  // namespace titanite
