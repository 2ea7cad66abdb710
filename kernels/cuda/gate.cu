// A block owns a row, so that it can add up a shared gate's gradient. Memory bandwidth is the limit.
#include "kernels/cuda/reduce.cuh"
#include "kernels/gate.h"

namespace titanite {
namespace {

using namespace cuda;

template <int n, class T>
__device__ Vec<n> sigmoids(const Matrix<const T>& gate, unsigned column) {
    Vec<n> s;
    if (gate.columns == 1) {
        const float shared = sigmoid(load<1>(gate[blockIdx.x])[0]);
        for (int i = 0; i < n; i++) s[i] = shared;
    } else {
        s = load<n>(gate[blockIdx.x] + column);
        for (int i = 0; i < n; i++) s[i] = sigmoid(s[i]);
    }
    return s;
}

template <class T, int n>
__global__ void gate_kernel(Matrix<T> out, Matrix<const T> x, Matrix<const T> gate) {
    for (unsigned column = threadIdx.x * n; column < x.columns; column += blockDim.x * n) {
        Vec<n> y = load<n>(x[blockIdx.x] + column);
        const Vec<n> s = sigmoids<n>(gate, column);
        for (int i = 0; i < n; i++) y[i] *= s[i];
        store(out[blockIdx.x] + column, y);
    }
}

template <class T, int n>
__global__ void gate_backward_kernel(Matrix<T> dx, Matrix<T> dgate, Matrix<const T> dy, Matrix<const T> x,
                                     Matrix<const T> gate) {
    float sum = 0;
    for (unsigned column = threadIdx.x * n; column < x.columns; column += blockDim.x * n) {
        Vec<n> din = load<n>(dy[blockIdx.x] + column);
        Vec<n> dg = load<n>(x[blockIdx.x] + column);
        const Vec<n> s = sigmoids<n>(gate, column);
        for (int i = 0; i < n; i++) {
            din[i] *= s[i];
            dg[i] *= din[i] * (1 - s[i]);
            sum += dg[i];
        }
        store(dx[blockIdx.x] + column, din);
        if (gate.columns != 1) store(dgate[blockIdx.x] + column, dg);
    }
    if (gate.columns != 1) return;
    sum = block_reduce(sum);
    if (threadIdx.x == 0) store(dgate[blockIdx.x], Vec<1>{{sum}});
}

}  // namespace

void GateForward::cuda(Gpu& gpu) const {
    with_vecs(x.columns(), is_shared() ? reads(out, x) : reads(out, x, gate), [&]<class T, int n>(Vecs<T, n>) {
        launch<gate_kernel<T, n>>(gpu, {x.rows(), threads_for(x.columns() / n)}, out, x, gate);
    });
}

void GateBackward::cuda(Gpu& gpu) const {
    const TensorList in_vecs = is_shared() ? reads(dx, dy, x) : reads(dx, dy, x, dgate, gate);
    with_vecs(x.columns(), in_vecs, [&]<class T, int n>(Vecs<T, n>) {
        launch<gate_backward_kernel<T, n>>(gpu, {x.rows(), threads_for(x.columns() / n), reduce_bytes}, dx, dgate, dy,
                                           x, gate);
    });
}

}  // namespace titanite
