// Memory bandwidth limits all of these. Unless a kernel says otherwise, a thread owns one vec.
#include "kernels/cuda/reduce.cuh"
#include "kernels/elementwise.h"

namespace titanite {
namespace {

using namespace cuda;

template <class Out, class In, int n>
__global__ void copy_kernel(Matrix<Out> out, Matrix<const In> x) {
    const auto [row, column] = my_vec<n>(x.columns);
    if (row < x.rows) store(out[row] + column, load<n>(x[row] + column));
}

template <class T, int n>
__global__ void add_kernel(Matrix<T> out, Matrix<const T> a, Matrix<const T> b) {
    const auto [row, column] = my_vec<n>(out.columns);
    if (row >= out.rows) return;
    Vec<n> sum = load<n>(a[row] + column);
    sum.add(load<n>(b[row] + column));
    store(out[row] + column, sum);
}

// Each part is one row.
template <class T, int n>
__global__ void sum_parts_kernel(T* out, Matrix<const T> parts) {
    const int64_t column = thread_index() * n;
    if (column >= parts.columns) return;
    Vec<n> sum;
#pragma unroll 4
    for (int64_t part = 0; part < parts.rows; part++) sum.add(load<n>(parts[part] + column));
    store(out + column, sum);
}

// The rows of x are dealt out to bands. out[band] = the sum of its rows.
// A block owns 32 vecs of columns in one band. Its warps take the rows in turn, and the first adds up their sums.
template <class T, int n>
__global__ void add_row_sum_kernel(Matrix<float> out, Matrix<const T> x) {
    const int64_t band = blockIdx.x % out.rows;
    const int64_t column = (blockIdx.x / out.rows * warp_size + lane()) * n;
    const int warps = static_cast<int>(blockDim.x / warp_size);
    Vec<n> sum;
    if (column < x.columns) {
#pragma unroll 4
        for (int64_t row = band * warps + warp(); row < x.rows; row += out.rows * warps)
            sum.add(load<n>(x[row] + column));
    }
    auto* sums = static_cast<float*>(dynamic_shared());
    store(sums + threadIdx.x * n, sum);
    __syncthreads();
    if (warp() != 0 || column >= x.columns) return;
    for (int other = 1; other < warps; other++) sum.add(load<n>(sums + (other * warp_size + lane()) * n));
    store(out[band] + column, sum);
}

// A block owns 32 columns, and its warps take the rows in turn. There are few, so latency is the limit.
__global__ void __launch_bounds__(1024)
    finish_sums_kernel(float* first, int64_t first_size, float* second, Matrix<const float> parts, bool add) {
    const int64_t column = blockIdx.x * warp_size + lane();
    const int warps = static_cast<int>(blockDim.x / warp_size);
    float sum = 0;
    if (column < parts.columns) {
#pragma unroll 8
        for (int64_t row = warp(); row < parts.rows; row += warps) sum += parts[row][column];
    }
    auto* sums = static_cast<float*>(dynamic_shared());
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (warp() != 0 || column >= parts.columns) return;
    for (int other = 1; other < warps; other++) sum += sums[other * warp_size + lane()];
    float& out = column < first_size ? first[column] : second[column - first_size];
    out = add ? out + sum : sum;
}

Tensor as_one_row(const Tensor& tensor) { return tensor.reshape(1, tensor.size()); }

}  // namespace

void cuda::finish_sums(Gpu& gpu, const Tensor& parts, const Tensor& first, const Tensor& second, bool add) {
    EXPECT(parts.columns() == first.size() + second.size());
    const int threads = threads_for(divide_up(parts.rows(), 8) * warp_size, 1024);
    launch<finish_sums_kernel>(gpu, {divide_up(parts.columns(), warp_size), threads, threads * int64_t{sizeof(float)}},
                               first.data<float>(), first.size(), second.data<float>(), parts, add);
}

void Zero::cuda(Gpu& gpu) const {
    if (out.size() > 0) check(cudaMemsetAsync(out.address(), 0, out.bytes(), gpu.stream()), "clearing memory");
}

void Copy::cuda(Gpu& gpu) const {
    const bool flat = out.contiguous() && x.contiguous();
    const Tensor to = flat ? as_one_row(out) : out;
    const Tensor from = flat ? as_one_row(x) : x;
    with_float_type(x.dtype(), [&]<class In>(In) {
        with_vecs(from.columns(), reads(to, from), [&]<class Out, int n>(Vecs<Out, n>) {
            launch<copy_kernel<Out, In, n>>(gpu, one_thread_each(x.size() / n), to, from);
        });
    });
}

void Add::cuda(Gpu& gpu) const {
    const bool flat = out.contiguous() && a.contiguous() && b.contiguous();
    const Tensor sum = flat ? as_one_row(out) : out;
    const Tensor left = flat ? as_one_row(a) : a;
    const Tensor right = flat ? as_one_row(b) : b;
    with_vecs(sum.columns(), reads(sum, left, right), [&]<class T, int n>(Vecs<T, n>) {
        launch<add_kernel<T, n>>(gpu, one_thread_each(out.size() / n), sum, left, right);
    });
}

void SumParts::cuda(Gpu& gpu) const {
    const Tensor rows = parts.reshape(part_count(), out.size());
    with_vecs(out.size(), reads(as_one_row(out), rows), [&]<class T, int n>(Vecs<T, n>) {
        launch<sum_parts_kernel<T, n>>(gpu, one_thread_each(out.size() / n), out.data<T>(), rows);
    });
}

// Atomic additions would come in any order. Instead, many rows are first summed to a few.
void AddRowSum::cuda(Gpu& gpu) const {
    if (x.size() == 0) return;
    const Tensor bands = gpu.scratch(DType::fp32, std::clamp<int64_t>(x.rows() / 64, 1, 128), x.columns());
    with_vecs(x.columns(), reads(x, bands), [&]<class T, int n>(Vecs<T, n>) {
        const int threads = threads_for(divide_up(x.rows(), 8) * warp_size);
        const Shape shape{bands.rows() * divide_up(x.columns(), warp_size * n), threads, threads * n * 4};
        launch<add_row_sum_kernel<T, n>>(gpu, shape, bands, x);
    });
    finish_sums(gpu, bands, out);
}

}  // namespace titanite
