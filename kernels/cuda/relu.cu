// A thread owns one vec of a row. Memory bandwidth is the limit.
#include "kernels/cuda/vec.cuh"
#include "kernels/relu.h"

namespace titanite {
namespace {

using namespace cuda;

template <class T, int n>
__global__ void relu_kernel(Matrix<T> y, Matrix<const T> x) {
    const auto [row, column] = my_vec<n>(y.columns);
    if (row >= y.rows) return;
    Vec<n> values = load<n>(x[row] + column);
    for (int i = 0; i < n; i++) values[i] = values[i] <= 0 ? 0 : values[i];
    store(y[row] + column, values);
}

template <class T, int n>
__global__ void relu_backward_kernel(Matrix<T> dx, Matrix<const T> dy, Matrix<const T> y) {
    const auto [row, column] = my_vec<n>(y.columns);
    if (row >= y.rows) return;
    const Vec<n> out = load<n>(y[row] + column);
    Vec<n> gradient = load<n>(dy[row] + column);
    for (int i = 0; i < n; i++) gradient[i] = out[i] > 0 ? gradient[i] : 0;
    store(dx[row] + column, gradient);
}

}  // namespace

void ReluForward::cuda(Gpu& gpu) const {
    with_vecs(y.columns(), reads(y, x),
              [&]<class T, int n>(Vecs<T, n>) { launch<relu_kernel<T, n>>(gpu, one_thread_each(y.size() / n), y, x); });
}

void ReluBackward::cuda(Gpu& gpu) const {
    with_vecs(y.columns(), reads(dx, dy, y), [&]<class T, int n>(Vecs<T, n>) {
        launch<relu_backward_kernel<T, n>>(gpu, one_thread_each(y.size() / n), dx, dy, y);
    });
}

}  // namespace titanite
