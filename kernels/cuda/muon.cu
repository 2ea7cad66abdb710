// Memory bandwidth limits all of these. Unless a kernel says otherwise, a thread owns one vec.
#include <cmath>

#include "kernels/cuda/reduce.cuh"
#include "kernels/muon.h"

namespace titanite {
namespace {

using namespace cuda;

template <class T, int n>
__global__ void muon_momentum_kernel(T* out, float* momentum, const float* gradient, int64_t size, const float* clip,
                                     float rest) {
    const int64_t first = thread_index() * n;
    if (first >= size) return;
    const float factor = *clip;
    if (std::isnan(factor)) return store(out + first, Vec<n>{});
    Vec<n> ahead = load<n>(gradient + first);
    Vec<n> mean = load<n>(momentum + first);
    for (int i = 0; i < n; i++) {
        const float g = factor * ahead[i];
        mean[i] = fmaf(rest, g - mean[i], mean[i]);
        ahead[i] = fmaf(rest, g - mean[i], mean[i]);
    }
    store(momentum + first, mean);
    store(out + first, ahead);
}

// In these two, a row has as many blocks as `sums` has columns, and they stride over it.
template <class T, int n>
__global__ void muon_squares_kernel(Matrix<float> sums, Matrix<const T> x) {
    const int64_t row = blockIdx.x / sums.columns, part = blockIdx.x % sums.columns;
    float sum = 0;
    for (int64_t i = (part * blockDim.x + threadIdx.x) * n; i < x.columns; i += sums.columns * blockDim.x * n) {
        const Vec<n> values = load<n>(x[row] + i);
        for (int j = 0; j < n; j++) sum += values[j] * values[j];
    }
    sum = block_reduce(sum);
    if (threadIdx.x == 0) sums[row][part] = sum;
}

template <class T, int n>
__global__ void muon_normalize_kernel(Matrix<T> out, Matrix<const T> x, Matrix<const float> sums, float least_length) {
    const int64_t row = blockIdx.x / sums.columns, part = blockIdx.x % sums.columns;
    float sum = 0;
    for (int64_t i = threadIdx.x; i < sums.columns; i += blockDim.x) sum += sums[row][i];
    const float scale = 1 / fmaxf(sqrtf(block_reduce(sum)), least_length);
    for (int64_t i = (part * blockDim.x + threadIdx.x) * n; i < x.columns; i += sums.columns * blockDim.x * n) {
        Vec<n> scaled;
        scaled.add(load<n>(x[row] + i), scale);
        store(out[row] + i, scaled);
    }
}

template <class T, int n>
__global__ void muon_polynomial_kernel(Matrix<T> out, Matrix<const T> x, MuonPolynomial::Coefficients k) {
    const auto [row, column] = my_vec<n>(x.columns);
    if (row >= x.rows) return;
    Vec<n> sum;
    for (int i = 0; i < n; i++) sum[i] = column + i == row % x.columns ? k.a : 0;
    sum.add(load<n>(x[row] + column), k.b);
    sum.add(load<n>(out[row] + column), k.c);
    store(out[row] + column, sum);
}

template <class T, int n>
__global__ void muon_step_kernel(float* master, Bf16* rounded, const T* direction, int64_t size, const float* clip,
                                 float step_size, float decay) {
    const int64_t first = thread_index() * n;
    if (first >= size || std::isnan(*clip)) return;
    const Vec<n> along = load<n>(direction + first);
    Vec<n> weight = load<n>(master + first);
    for (int i = 0; i < n; i++) weight[i] = fmaf(-step_size, along[i], decay * weight[i]);
    store(master + first, weight);
    if (rounded != nullptr) store(rounded + first, weight);
}

}  // namespace

void MuonMomentum::cuda(Gpu& gpu) const {
    with_vecs(out.size(), reads(out, momentum, gradient), [&]<class T, int n>(Vecs<T, n>) {
        launch<muon_momentum_kernel<T, n>>(gpu, one_thread_each(out.size() / n), out.data<T>(), momentum.data<float>(),
                                           gradient.data<float>(), out.size(), clip.data<float>(), rest);
    });
}

void MuonNormalize::cuda(Gpu& gpu) const {
    if (x.size() == 0) return;
    with_vecs(x.columns(), reads(out, x), [&]<class T, int n>(Vecs<T, n>) {
        const int threads = threads_for(x.columns() / n);
        const int64_t pieces = x.rows() * divide_up(x.columns() / n, threads);
        const Tensor sums =
            gpu.scratch(DType::fp32, x.rows(), divide_up(summing_blocks(gpu, pieces, threads, 1), x.rows()));
        const Shape shape{sums.size(), threads, reduce_bytes};
        launch<muon_squares_kernel<T, n>>(gpu, shape, sums, x);
        launch<muon_normalize_kernel<T, n>>(gpu, shape, out, x, sums, least_length);
    });
}

void MuonPolynomial::cuda(Gpu& gpu) const {
    with_vecs(x.columns(), reads(out, x), [&]<class T, int n>(Vecs<T, n>) {
        launch<muon_polynomial_kernel<T, n>>(gpu, one_thread_each(x.size() / n), out, x, coefficients);
    });
}

void MuonStep::cuda(Gpu& gpu) const {
    with_vecs(master.size(), reads(direction, master, rounded), [&]<class T, int n>(Vecs<T, n>) {
        launch<muon_step_kernel<T, n>>(gpu, one_thread_each(master.size() / n), master.data<float>(),
                                       rounded.data<Bf16>(), direction.data<T>(), master.size(), clip.data<float>(),
                                       step_size, decay);
    });
}

}  // namespace titanite
