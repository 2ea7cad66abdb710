// A block works on one row at a time, and each thread on the same vecs of it in every pass. Only the first pass goes
// to memory, whose bandwidth is the limit; the others find the row in the cache.
#include "kernels/cuda/reduce.cuh"
#include "kernels/norm.h"

namespace titanite {
namespace {

using namespace cuda;

// Calls body(column) for each of this thread's vecs of a row.
template <int n, class Body>
__device__ void for_my_vecs(int64_t width, const Body& body) {
    for (unsigned column = threadIdx.x * n; column < width; column += blockDim.x * n) body(column);
}

template <int n, class T>
__device__ float mean_of(const T* x, int64_t width) {
    float sum = 0;
    for_my_vecs<n>(width, [&](unsigned column) {
        const Vec<n> vec = load<n>(x + column);
        for (int i = 0; i < n; i++) sum += vec[i];
    });
    return block_reduce(sum) / static_cast<float>(width);
}

template <class T, int n>
__global__ void norm_kernel(Matrix<T> out, Matrix<T> x, Matrix<const T> residual, const T* weight, const T* bias,
                            float eps, float offset) {
    T* in = x[blockIdx.x];
    if (residual) {
        for_my_vecs<n>(x.columns, [&](unsigned column) {
            Vec<n> sum = load<n>(in + column);
            sum.add(load<n>(residual[blockIdx.x] + column));
            store(in + column, sum);
        });
    }
    const float mean = bias != nullptr ? mean_of<n>(in, x.columns) : 0;
    float squares = 0;
    for_my_vecs<n>(x.columns, [&](unsigned column) {
        const Vec<n> vec = load<n>(in + column);
        for (int i = 0; i < n; i++) squares += (vec[i] - mean) * (vec[i] - mean);
    });
    const float scale = rsqrtf(block_reduce(squares) / static_cast<float>(x.columns) + eps);

    for_my_vecs<n>(x.columns, [&](unsigned column) {
        const Vec<n> vec = load<n>(in + column);
        const Vec<n> w = load<n>(weight + column);
        Vec<n> y = bias != nullptr ? load<n>(bias + column) : Vec<n>{};
        for (int i = 0; i < n; i++) y[i] += (vec[i] - mean) * scale * (w[i] + offset);
        store(out[blockIdx.x] + column, y);
    });
}

// Blocks take the rows in turn. Each leaves its rows' part of dweight, then of dbias if `centred`, in its row of
// `parts`. It keeps them in shared memory meanwhile, if they fit.
template <class T, int n>
__global__ void __launch_bounds__(usual_threads, 4)
    norm_backward_kernel(Matrix<T> dx, Matrix<float> parts, Matrix<const T> dy, Matrix<const T> dskip,
                         Matrix<const T> x, const T* weight, float eps, float offset, bool centred, bool parts_fit) {
    const int64_t width = x.columns;
    constexpr int reduce_floats = reduce_bytes / sizeof(float);
    float* sums = parts_fit ? static_cast<float*>(dynamic_shared()) + reduce_floats : parts[blockIdx.x];
    for (int64_t start = 0; start < parts.columns; start += width)
        for_my_vecs<n>(width, [&](unsigned column) { store(sums + start + column, Vec<n>{}); });
    const auto add_to_sums = [&](int64_t place, Vec<n> vec) {
        vec.add(load<n>(sums + place));
        store(sums + place, vec);
    };

    for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x) {
        // A row's passes wait for each other, and there are too few blocks for others to keep the memory busy
        // meanwhile.
        if (const int64_t next = row + gridDim.x; next < x.rows) {
            for_my_vecs<n>(width, [&](unsigned column) {
                prefetch(x[next] + column);
                prefetch(dy[next] + column);
                if (dskip) prefetch(dskip[next] + column);
            });
        }
        const float mean = centred ? mean_of<n>(x[row], width) : 0;
        float squares = 0;
        float sum_g = 0;
        float sum_gx = 0;
        for_my_vecs<n>(width, [&](unsigned column) {
            const Vec<n> in = load<n>(x[row] + column);
            const Vec<n> dout = load<n>(dy[row] + column);
            const Vec<n> w = load<n>(weight + column);
            for (int i = 0; i < n; i++) {
                squares += (in[i] - mean) * (in[i] - mean);
                sum_g += dout[i] * (w[i] + offset);
                sum_gx += dout[i] * (w[i] + offset) * (in[i] - mean);
            }
        });
        const float share = 1 / static_cast<float>(width);
        const float scale = rsqrtf(block_reduce(squares) * share + eps);
        const float mean_g = centred ? block_reduce(sum_g) * share : 0;
        const float mean_gn = block_reduce(sum_gx) * share * scale;

        for_my_vecs<n>(width, [&](unsigned column) {
            Vec<n> din = dskip ? load<n>(dskip[row] + column) : Vec<n>{};
            const Vec<n> in = load<n>(x[row] + column);
            const Vec<n> dout = load<n>(dy[row] + column);
            const Vec<n> w = load<n>(weight + column);
            Vec<n> dweight;
            for (int i = 0; i < n; i++) {
                const float normed = (in[i] - mean) * scale;
                dweight[i] = dout[i] * normed;
                din[i] += (dout[i] * (w[i] + offset) - mean_g - normed * mean_gn) * scale;
            }
            store(dx[row] + column, din);
            add_to_sums(column, dweight);
            if (centred) add_to_sums(width + column, dout);
        });
    }
    for (int64_t start = 0; start < parts.columns; start += width) {
        for_my_vecs<n>(
            width, [&](unsigned column) { store(parts[blockIdx.x] + start + column, load<n>(sums + start + column)); });
    }
}

}  // namespace

void NormForward::cuda(Gpu& gpu) const {
    with_vecs(x.columns(), reads(out, x, residual, weight, bias), [&]<class T, int n>(Vecs<T, n>) {
        launch<norm_kernel<T, n>>(gpu, {x.rows(), threads_for(x.columns() / n), reduce_bytes}, out, x, residual,
                                  weight.data<T>(), bias.data<T>(), eps, offset);
    });
}

void NormBackward::cuda(Gpu& gpu) const {
    const int64_t width = x.columns();
    const int64_t sums = dbias ? 2 * width : width;
    const bool parts_fit = 4 * sums <= 48 << 10;
    with_vecs(width, reads(dx, dy, dskip, x, weight), [&]<class T, int n>(Vecs<T, n>) {
        const int threads = threads_for(width / n);
        const Tensor parts = gpu.scratch(DType::fp32, summing_blocks(gpu, x.rows(), threads, sums), sums);
        const Shape shape{parts.rows(), threads, reduce_bytes + (parts_fit ? 4 * sums : 0)};
        launch<norm_backward_kernel<T, n>>(gpu, shape, dx, parts, dy, dskip, x, weight.data<T>(), eps, offset,
                                           bool(dbias), parts_fit);
        finish_sums(gpu, parts, dweight, dbias);
    });
}

}  // namespace titanite
