// RMSNorm on a GPU, with the residual add that comes before it in a decoder layer:
//
//     x += residual        out = x / sqrt(mean(x²) + eps) * weight
//
// That is a few operations for each element read, so the ladder is about using memory well. Until the last rung, the
// add is a kernel of its own.
#include "kernels/bench/ladders/element.cuh"
#include "kernels/bench/ladders/rungs.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/elementwise.h"

namespace titanite::bench {
namespace {

using namespace cuda;

// 1. thread. A thread owns a row. Memory is read in sectors of 32 bytes, and a warp's lanes are a whole row apart, so
// each of its loads asks for 32 sectors and uses one element of each. And 8,192 threads leave most of a GPU idle.
template <class T>
__global__ void thread_per_row_kernel(Matrix<T> out, Matrix<const T> x, const T* weight, float eps) {
    const int64_t row = thread_index();
    if (row >= x.rows) return;
    float squares = 0;
    for (int64_t i = 0; i < x.columns; i++) squares += get(x[row] + i) * get(x[row] + i);
    const float scale = rsqrtf(squares / static_cast<float>(x.columns) + eps);
    for (int64_t i = 0; i < x.columns; i++) put(out[row] + i, get(x[row] + i) * scale * get(weight + i));
}

// 2. warp. A warp owns a row, and its lanes take neighbouring elements, so its loads coalesce. Shuffles add up the
// lanes' sums. But a load of 2 or 4 bytes a lane keeps too few bytes on their way to hide memory's latency.
template <class T>
__global__ void warp_per_row_kernel(Matrix<T> out, Matrix<const T> x, const T* weight, float eps) {
    const int64_t row = thread_index() / warp_size;
    if (row >= x.rows) return;
    float squares = 0;
    for (int64_t i = lane(); i < x.columns; i += warp_size) squares += get(x[row] + i) * get(x[row] + i);
    const float scale = rsqrtf(warp_reduce(squares) / static_cast<float>(x.columns) + eps);
    for (int64_t i = lane(); i < x.columns; i += warp_size)
        put(out[row] + i, get(x[row] + i) * scale * get(weight + i));
}

// 3. packs. A lane moves n elements at once: 16 bytes, if the rows are aligned for it. But a multiprocessor works on
// dozens of rows together, which can push each other out of its cache before the second loop reads them again.
template <class T, int n>
__global__ void packed_warp_kernel(Matrix<T> out, Matrix<const T> x, const T* weight, float eps) {
    const int64_t row = thread_index() / warp_size;
    if (row >= x.rows) return;
    float squares = 0;
    for (int64_t column = lane() * n; column < x.columns; column += warp_size * n) {
        const Vec<n> vec = load<n>(x[row] + column);
        for (int i = 0; i < n; i++) squares += vec[i] * vec[i];
    }
    const float scale = rsqrtf(warp_reduce(squares) / static_cast<float>(x.columns) + eps);
    for (int64_t column = lane() * n; column < x.columns; column += warp_size * n) {
        Vec<n> vec = load<n>(x[row] + column);
        const Vec<n> w = load<n>(weight + column);
        for (int i = 0; i < n; i++) vec[i] *= scale * w[i];
        store(out[row] + column, vec);
    }
}

// 4. block. A block owns a row, so few rows are open at once, and even a short batch fills the GPU. Its warps' sums
// meet in shared memory. What is left to save is a pass: the add writes x to memory, and this kernel reads it back.
template <class T, int n>
__global__ void block_per_row_kernel(Matrix<T> out, Matrix<const T> x, const T* weight, float eps) {
    const int64_t row = blockIdx.x;
    float squares = 0;
    for (int64_t column = threadIdx.x * n; column < x.columns; column += blockDim.x * n) {
        const Vec<n> vec = load<n>(x[row] + column);
        for (int i = 0; i < n; i++) squares += vec[i] * vec[i];
    }
    const float scale = rsqrtf(block_reduce(squares) / static_cast<float>(x.columns) + eps);
    for (int64_t column = threadIdx.x * n; column < x.columns; column += blockDim.x * n) {
        Vec<n> vec = load<n>(x[row] + column);
        const Vec<n> w = load<n>(weight + column);
        for (int i = 0; i < n; i++) vec[i] *= scale * w[i];
        store(out[row] + column, vec);
    }
}

// 5. product, in kernels/cuda/norm.cu. The same kernel does the add, so four passes over memory take the place of five.

template <class T, auto kernel>
void add_then(Gpu& gpu, const NormForward& op, const Shape& shape) {
    Add{op.x, op.x, op.residual}.cuda(gpu);
    launch<kernel>(gpu, shape, op.out, op.x, op.weight.data<T>(), op.eps);
}

void run_thread(Gpu& gpu, const NormForward& op) {
    with_float_type(op.x.dtype(),
                    [&]<class T>(T) { add_then<T, thread_per_row_kernel<T>>(gpu, op, one_thread_each(op.x.rows())); });
}

void run_warp(Gpu& gpu, const NormForward& op) {
    with_float_type(op.x.dtype(), [&]<class T>(T) {
        add_then<T, warp_per_row_kernel<T>>(gpu, op, one_thread_each(op.x.rows() * warp_size));
    });
}

void run_packs(Gpu& gpu, const NormForward& op) {
    with_vecs(op.x.columns(), reads(op.out, op.x, op.weight), [&]<class T, int n>(Vecs<T, n>) {
        add_then<T, packed_warp_kernel<T, n>>(gpu, op, one_thread_each(op.x.rows() * warp_size));
    });
}

void run_block(Gpu& gpu, const NormForward& op) {
    with_vecs(op.x.columns(), reads(op.out, op.x, op.weight), [&]<class T, int n>(Vecs<T, n>) {
        add_then<T, block_per_row_kernel<T, n>>(gpu, op, {op.x.rows(), threads_for(op.x.columns() / n), reduce_bytes});
    });
}

}  // namespace

Rungs<NormForward> rmsnorm_cuda_rungs() {
    return {{.name = "thread", .idea = "a thread for each row", .cuda = run_thread},
            {.name = "warp", .idea = "a warp for each row, so that loads coalesce", .cuda = run_warp},
            {.name = "packs", .idea = "16 bytes to a load", .cuda = run_packs},
            {.name = "block", .idea = "a block for each row", .cuda = run_block},
            {.name = "product", .idea = "the residual add joins the kernel"}};
}

}  // namespace titanite::bench
