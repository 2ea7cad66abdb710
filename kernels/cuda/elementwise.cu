// Memory bandwidth limits all of these. Unless a kernel says otherwise, a thread owns one pack.
#include "kernels/cuda/pack.cuh"
#include "kernels/elementwise.h"

namespace titanite {
namespace {

using namespace cuda;

template <class Out, class In, int n>
__global__ void copy_kernel(Matrix<Out> out, Matrix<const In> x) {
    const auto [row, column] = my_pack<n>(x.columns);
    if (row < x.rows) store(out[row] + column, load<n>(x[row] + column));
}

template <class T, int n>
__global__ void add_kernel(Matrix<T> out, Matrix<const T> a, Matrix<const T> b) {
    const auto [row, column] = my_pack<n>(out.columns);
    if (row >= out.rows) return;
    Pack<n> sum = load<n>(a[row] + column);
    sum.add(load<n>(b[row] + column));
    store(out[row] + column, sum);
}

// Each part is one row.
template <class T, int n>
__global__ void sum_parts_kernel(T* out, Matrix<const T> parts) {
    const int64_t column = thread_index() * n;
    if (column >= parts.columns) return;
    Pack<n> sum;
#pragma unroll 4
    for (int64_t part = 0; part < parts.rows; part++) sum.add(load<n>(parts[part] + column));
    store(out + column, sum);
}

// The rows of x are dealt out to bands. out[band] = the sum of its rows, plus what was there if `add`.
// A block owns 32 packs of columns in one band. Its warps take the rows in turn, and the first adds up their sums.
template <class T, int n>
__global__ void add_row_sum_kernel(Matrix<float> out, Matrix<const T> x, bool add) {
    const int64_t band = blockIdx.x % out.rows;
    const int64_t column = (blockIdx.x / out.rows * warp_size + lane()) * n;
    const int warps = static_cast<int>(blockDim.x / warp_size);
    Pack<n> sum;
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
    if (add) sum.add(load<n>(out[band] + column));
    store(out[band] + column, sum);
}

void sum_bands(Gpu& gpu, const Tensor& out, const Tensor& x, bool add) {
    with_packs(x.columns(), reads(x, out), [&]<class T, int n>(Packs<T, n>) {
        const int threads = threads_for(divide_up(x.rows(), 8) * warp_size);
        const Shape shape{out.rows() * divide_up(x.columns(), warp_size * n), threads, threads * n * 4};
        launch<add_row_sum_kernel<T, n>>(gpu, shape, out, x, add);
    });
}

Tensor as_one_row(const Tensor& tensor) { return tensor.reshape(1, tensor.size()); }

}  // namespace

void Zero::cuda(Gpu& gpu) const {
    if (out.size() > 0) check(cudaMemsetAsync(out.address(), 0, out.bytes(), gpu.stream()), "clearing memory");
}

void Copy::cuda(Gpu& gpu) const {
    const bool flat = out.contiguous() && x.contiguous();
    const Tensor to = flat ? as_one_row(out) : out;
    const Tensor from = flat ? as_one_row(x) : x;
    with_float_type(x.dtype(), [&]<class In>(In) {
        with_packs(from.columns(), reads(to, from), [&]<class Out, int n>(Packs<Out, n>) {
            launch<copy_kernel<Out, In, n>>(gpu, one_thread_each(x.size() / n), to, from);
        });
    });
}

void Add::cuda(Gpu& gpu) const {
    const bool flat = out.contiguous() && a.contiguous() && b.contiguous();
    const Tensor sum = flat ? as_one_row(out) : out;
    const Tensor left = flat ? as_one_row(a) : a;
    const Tensor right = flat ? as_one_row(b) : b;
    with_packs(sum.columns(), reads(sum, left, right), [&]<class T, int n>(Packs<T, n>) {
        launch<add_kernel<T, n>>(gpu, one_thread_each(out.size() / n), sum, left, right);
    });
}

void SumParts::cuda(Gpu& gpu) const {
    const Tensor rows = parts.reshape(part_count(), out.size());
    with_packs(out.size(), reads(as_one_row(out), rows), [&]<class T, int n>(Packs<T, n>) {
        launch<sum_parts_kernel<T, n>>(gpu, one_thread_each(out.size() / n), out.data<T>(), rows);
    });
}

// Atomic additions would come in any order. Instead, many rows are first summed to a few.
void AddRowSum::cuda(Gpu& gpu) const {
    if (x.size() == 0) return;
    const int64_t bands = std::min<int64_t>(x.rows() / 64, 64);
    const Tensor few = bands > 1 ? gpu.scratch(DType::fp32, bands, x.columns()) : x;
    if (bands > 1) sum_bands(gpu, few, x, false);
    sum_bands(gpu, as_one_row(out), few, true);
}

}  // namespace titanite
