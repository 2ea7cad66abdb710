// Unless a kernel says otherwise, a thread owns one vec of a row, and memory bandwidth is the limit.
#include "kernels/cuda/vec.cuh"
#include "kernels/interaction.h"

namespace titanite {
namespace {

using namespace cuda;

constexpr int64_t most_shared_floats = (48 << 10) / sizeof(float);
constexpr int most_pair_threads = 512;

// A sample's dense vector, and then its pooled ones.
template <class T>
struct Vectors {
    __device__ T* at(int64_t sample, int64_t i) const {
        return i == 0 ? dense[sample] : pooled[sample] + (i - 1) * dense.columns;
    }

    Matrix<T> dense;
    Matrix<T> pooled;
};

// A block owns a sample, and a thread a pair of its vectors. They pass through shared memory `band` columns at a time,
// which is all of them at usual sizes. Rows lie an odd number of floats apart there, so that a warp's pairs read from
// different banks. The bandwidth of shared memory is the limit.
template <class T>
__global__ void __launch_bounds__(most_pair_threads)
    dot_interaction_kernel(Matrix<T> out, Vectors<const T> x, int count, int band) {
    auto* shared = static_cast<float*>(dynamic_shared());
    const auto width = static_cast<int>(x.dense.columns);
    const int pairs = count * (count - 1) / 2;
    const int stride = band | 1;
    const auto thread = static_cast<int>(threadIdx.x);
    const auto threads = static_cast<int>(blockDim.x);
    for (int column = thread; column < width; column += threads) out[blockIdx.x][column] = x.dense[blockIdx.x][column];

    int i = 0;
    for (int pair = thread; pair - thread < pairs; pair += threads) {
        while (pair < pairs && pair_number(i + 1, i + 2, count) <= pair) i++;
        const auto j = static_cast<int>(pair - pair_number(i, i + 1, count)) + i + 1;
        Vec<1> sum;
        for (int first = 0; first < width; first += band) {
            const int columns = min(band, width - first);
            __syncthreads();
            for (int k = thread; k < count * columns; k += threads)
                shared[k / columns * stride + k % columns] =
                    load<1>(x.at(blockIdx.x, k / columns) + first + k % columns)[0];
            __syncthreads();
            if (pair >= pairs) continue;
#pragma unroll 8
            for (int k = 0; k < columns; k++) sum[0] += shared[i * stride + k] * shared[j * stride + k];
        }
        if (pair < pairs) store(out[blockIdx.x] + width + pair, sum);
    }
}

// A thread owns one vec of one of a sample's vectors. The sample's other threads read the same numbers, from the cache.
template <class T, int n>
__global__ void dot_interaction_backward_kernel(Vectors<T> dx, Matrix<const T> dy, Vectors<const T> x, int count) {
    const int64_t width = x.dense.columns;
    const auto [vector, column] = my_vec<n>(width);
    const int64_t sample = vector / count;
    const auto i = static_cast<int>(vector % count);
    if (sample >= dy.rows) return;
    Vec<n> sum;
    for (int k = 0; k < n && i == 0; k++) sum[k] = load<1>(dy[sample] + column + k)[0];
#pragma unroll 4
    for (int j = 0; j < count; j++) {
        if (j == i) continue;
        const float dproduct = load<1>(dy[sample] + width + pair_number(min(i, j), max(i, j), count))[0];
        sum.add(load<n>(x.at(sample, j) + column), dproduct);
    }
    store(dx.at(sample, i) + column, sum);
}

template <class T, int n>
__global__ void cross_kernel(Matrix<T> y, Matrix<const T> x0, Matrix<const T> u, Matrix<const T> x) {
    const auto [row, column] = my_vec<n>(y.columns);
    if (row >= y.rows) return;
    const Vec<n> start = load<n>(x0[row] + column);
    const Vec<n> factor = load<n>(u[row] + column);
    Vec<n> sum = load<n>(x[row] + column);
    for (int i = 0; i < n; i++) sum[i] += start[i] * factor[i];
    store(y[row] + column, sum);
}

template <class T, int n>
__global__ void cross_backward_kernel(Matrix<T> du, Matrix<T> dx0, Matrix<const T> dy, Matrix<const T> x0,
                                      Matrix<const T> u) {
    const auto [row, column] = my_vec<n>(dy.columns);
    if (row >= dy.rows) return;
    const Vec<n> dout = load<n>(dy[row] + column);
    const Vec<n> factor = load<n>(u[row] + column);
    Vec<n> dfactor = load<n>(x0[row] + column);
    Vec<n> dstart = load<n>(dx0[row] + column);
    for (int i = 0; i < n; i++) {
        dfactor[i] *= dout[i];
        dstart[i] += dout[i] * factor[i];
    }
    store(du[row] + column, dfactor);
    store(dx0[row] + column, dstart);
}

}  // namespace

void DotInteraction::cuda(Gpu& gpu) const {
    const int64_t band = std::min(dense.columns(), most_shared_floats / vectors() - 1);
    EXPECT(band > 0);
    const Shape shape{out.rows(), threads_for(pairs(), most_pair_threads), 4 * vectors() * (band | 1)};
    with_float_type(out.dtype(), [&]<class T>(T) {
        launch<dot_interaction_kernel<T>>(gpu, shape, out, Vectors<const T>{dense, pooled}, static_cast<int>(vectors()),
                                          static_cast<int>(band));
    });
}

void DotInteractionBackward::cuda(Gpu& gpu) const {
    const auto count = static_cast<int>(DotInteraction{dy, dense, pooled}.vectors());
    with_vecs(dense.columns(), reads(ddense, dpooled, dense, pooled), [&]<class T, int n>(Vecs<T, n>) {
        launch<dot_interaction_backward_kernel<T, n>>(gpu, one_thread_each(count * dense.size() / n),
                                                      Vectors<T>{ddense, dpooled}, dy, Vectors<const T>{dense, pooled},
                                                      count);
    });
}

void CrossForward::cuda(Gpu& gpu) const {
    with_vecs(y.columns(), reads(y, x0, u, x), [&]<class T, int n>(Vecs<T, n>) {
        launch<cross_kernel<T, n>>(gpu, one_thread_each(y.size() / n), y, x0, u, x);
    });
}

void CrossBackward::cuda(Gpu& gpu) const {
    with_vecs(dy.columns(), reads(du, dx0, dy, x0, u), [&]<class T, int n>(Vecs<T, n>) {
        launch<cross_backward_kernel<T, n>>(gpu, one_thread_each(dy.size() / n), du, dx0, dy, x0, u);
    });
}

}  // namespace titanite
