// A thread owns one vec (see vec.cuh). Memory bandwidth is the limit, as long as the exponential and the division are
// the one-instruction kinds.
#include "kernels/activation.h"
#include "kernels/cuda/reduce.cuh"

namespace titanite {
namespace {

using namespace cuda;

template <class T, int n>
__global__ void swiglu_kernel(Matrix<T> out, Matrix<const T> gate_up) {
    const auto [row, column] = my_vec<n>(out.columns);
    if (row >= out.rows) return;
    const Vec<n> gate = load<n>(gate_up[row] + column);
    Vec<n> y = load<n>(gate_up[row] + out.columns + column);
    for (int i = 0; i < n; i++) y[i] *= gate[i] * sigmoid(gate[i]);
    store(out[row] + column, y);
}

template <class T, int n>
__global__ void swiglu_backward_kernel(Matrix<T> dgate_up, Matrix<const T> dy, Matrix<const T> gate_up) {
    const auto [row, column] = my_vec<n>(dy.columns);
    if (row >= dy.rows) return;
    const Vec<n> gate = load<n>(gate_up[row] + column);
    const Vec<n> up = load<n>(gate_up[row] + dy.columns + column);
    const Vec<n> dout = load<n>(dy[row] + column);
    Vec<n> dgate;
    Vec<n> dup;
    for (int i = 0; i < n; i++) {
        const float s = sigmoid(gate[i]);
        dgate[i] = dout[i] * up[i] * s * (1 + gate[i] * (1 - s));
        dup[i] = dout[i] * gate[i] * s;
    }
    store(dgate_up[row] + column, dgate);
    store(dgate_up[row] + dy.columns + column, dup);
}

struct Cdf {
    float value;
    float slope;
};

__device__ Cdf normal_cdf(float x, Gelu form) {
    if (form == Gelu::erf) return {0.5F + 0.5F * erff(0.707106781F * x), 0.398942280F * fast_exp(-0.5F * x * x)};
    constexpr float linear = 2 * 0.797884561F;  // (1 + tanh(u)) / 2 is sigmoid(2 u)
    constexpr float cubic = linear * 0.044715F;
    const float s = sigmoid(x * (linear + cubic * x * x));
    return {s, s * (1 - s) * (linear + 3 * cubic * x * x)};
}

template <class T, int n>
__global__ void gelu_kernel(Matrix<T> out, Matrix<const T> x, Gelu form) {
    const auto [row, column] = my_vec<n>(x.columns);
    if (row >= x.rows) return;
    Vec<n> y = load<n>(x[row] + column);
    for (int i = 0; i < n; i++) y[i] *= normal_cdf(y[i], form).value;
    store(out[row] + column, y);
}

template <class T, int n>
__global__ void gelu_backward_kernel(Matrix<T> dx, Matrix<const T> dy, Matrix<const T> x, Gelu form) {
    const auto [row, column] = my_vec<n>(x.columns);
    if (row >= x.rows) return;
    const Vec<n> in = load<n>(x[row] + column);
    Vec<n> gradient = load<n>(dy[row] + column);
    for (int i = 0; i < n; i++) {
        const Cdf cdf = normal_cdf(in[i], form);
        gradient[i] *= cdf.value + in[i] * cdf.slope;
    }
    store(dx[row] + column, gradient);
}

}  // namespace

void SwigluForward::cuda(Gpu& gpu) const {
    with_vecs(out.columns(), reads(out, gate_up), [&]<class T, int n>(Vecs<T, n>) {
        launch<swiglu_kernel<T, n>>(gpu, one_thread_each(out.size() / n), out, gate_up);
    });
}

void SwigluBackward::cuda(Gpu& gpu) const {
    with_vecs(dy.columns(), reads(dgate_up, dy, gate_up), [&]<class T, int n>(Vecs<T, n>) {
        launch<swiglu_backward_kernel<T, n>>(gpu, one_thread_each(dy.size() / n), dgate_up, dy, gate_up);
    });
}

void GeluForward::cuda(Gpu& gpu) const {
    with_vecs(x.columns(), reads(out, x), [&]<class T, int n>(Vecs<T, n>) {
        launch<gelu_kernel<T, n>>(gpu, one_thread_each(x.size() / n), out, x, form);
    });
}

void GeluBackward::cuda(Gpu& gpu) const {
    with_vecs(x.columns(), reads(dx, dy, x), [&]<class T, int n>(Vecs<T, n>) {
        launch<gelu_backward_kernel<T, n>>(gpu, one_thread_each(x.size() / n), dx, dy, x, form);
    });
}

}  // namespace titanite
