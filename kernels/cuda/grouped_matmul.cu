// All the experts' matmuls in one launch, on any GPU. The offsets stay on the GPU, so the host never waits for the
// router.
//
// A block owns 128 x 128 of one expert's result, and each of its warps a quarter of that. They go through the depth a
// slice at a time. The tensor cores are the limit, and then the L2 cache, from which neighbouring blocks read the same
// slices.
#include "kernels/cuda/grouped_matmul.h"
#include "kernels/cuda/warp_matmul.cuh"

namespace titanite {
namespace {

using namespace cuda;

constexpr int block_side = 128;
constexpr int warp_side = 64;

template <class T, MatmulForm form, int depth>
struct Slices {
    template <bool depth_down>
    using Slice = std::conditional_t<depth_down, Tile<T, depth, block_side>, Tile<T, block_side, depth>>;

    Slice<form == MatmulForm::at_b> a[2];
    Slice<form != MatmulForm::a_bt> b[2];
};

// The tile of out at (row, column), for one expert's matrices.
template <MatmulForm form, int slice, class Out, class T>
__device__ __forceinline__ void multiply_tile(Window<Out> out, Window<const T> a, Window<const T> b, int row,
                                              int column, bool add) {
    auto& slices = shared_tiles<Slices<T, form, slice>>();
    const int warp_row = warp() / 2 * warp_side;
    const int warp_column = warp() % 2 * warp_side;
    const Window<Out> mine = out.from(row + warp_row, column + warp_column);

    Sums<warp_side, warp_side> sums;
    if constexpr (form == MatmulForm::at_b) {
        if (add) sums.read(mine);
    }
    pipeline(
        static_cast<int>(divide_up(form == MatmulForm::at_b ? a.rows : a.columns, slice)),
        [&](int step, int side) {
            slices.a[side].fetch(form == MatmulForm::at_b ? a.from(step * slice, row) : a.from(row, step * slice));
            slices.b[side].fetch(form == MatmulForm::a_bt ? b.from(column, step * slice)
                                                          : b.from(step * slice, column));
        },
        [&](int /*step*/, int side) {
            if (mine.has(0, 0)) multiply<form>(sums, slices.a[side], slices.b[side], warp_row, warp_column);
        });
    sums.write(mine);
}

template <class T>
__device__ Window<T> rows_of_expert(const Matrix<T>& x, const int32_t* offsets, int expert) {
    return window(x, offsets[expert], offsets[expert + 1] - offsets[expert], 0, static_cast<int>(x.columns));
}

template <class T>
__device__ Window<T> matrix_of_expert(const Matrix<T>& stack, int experts, int expert) {
    const int64_t rows = stack.rows / experts;
    return window(stack, expert * rows, static_cast<int>(rows), 0, static_cast<int>(stack.columns));
}

template <MatmulForm form, int slice, class Out, class T>
__global__ void __launch_bounds__(tile_threads, 2)
    grouped_matmul_kernel(Matrix<Out> out, Matrix<const T> a, Matrix<const T> b, const int32_t* offsets, int experts,
                          bool add) {
    const auto across = static_cast<unsigned>(divide_up(out.columns, block_side));
    const int column = static_cast<int>(blockIdx.x % across) * block_side;
    const int band = static_cast<int>(blockIdx.x / across);
    if constexpr (form == MatmulForm::at_b) {
        const auto down = static_cast<int>(divide_up(a.columns, block_side));
        const int expert = band / down;
        if (add && offsets[expert] == offsets[expert + 1]) return;
        multiply_tile<form, slice>(matrix_of_expert(out, experts, expert), rows_of_expert(a, offsets, expert),
                                   rows_of_expert(b, offsets, expert), band % down * block_side, column, add);
    } else {
        const auto [expert, row] = find_group_tile(offsets, experts, block_side, band);
        if (row >= offsets[expert + 1] - offsets[expert]) return;
        multiply_tile<form, slice>(rows_of_expert(out, offsets, expert), rows_of_expert(a, offsets, expert),
                                   matrix_of_expert(b, experts, expert), row, column, false);
    }
}

template <MatmulForm form, int slice, class Out, class T>
void start(Gpu& gpu, const GroupedMatmul& op) {
    const int64_t bands = form == MatmulForm::at_b ? op.experts() * divide_up(op.a.columns(), block_side)
                                                   : count_group_tiles(op.a.rows(), op.experts(), block_side);
    const Shape shape{bands * divide_up(op.out.columns(), block_side), tile_threads, sizeof(Slices<T, form, slice>)};
    launch<grouped_matmul_kernel<form, slice, Out, T>>(gpu, shape, op.out, op.a, op.b, op.offsets.data<int32_t>(),
                                                       op.experts(), op.add);
}

template <class T, int slice>
void start_any(Gpu& gpu, const GroupedMatmul& op) {
    if (op.form == MatmulForm::a_bt) start<MatmulForm::a_bt, slice, T, T>(gpu, op);
    if (op.form == MatmulForm::a_b) start<MatmulForm::a_b, slice, T, T>(gpu, op);
    if (op.form == MatmulForm::at_b) start<MatmulForm::at_b, slice, float, T>(gpu, op);
}

}  // namespace

void cuda::grouped_matmul_sm80(Gpu& gpu, const GroupedMatmul& op, bool thin) {
    if (op.a.dtype() == DType::fp32) return start_any<float, 32>(gpu, op);
    if (thin) return start_any<Bf16, 32>(gpu, op);
    start_any<Bf16, 64>(gpu, op);
}

void GroupedMatmul::cuda(Gpu& gpu) const {
    if (is_low_rank()) return grouped_low_rank(gpu, *this);
    if (prefers_sm90(gpu, *this)) return grouped_matmul_sm90(gpu, *this);
    // Two blocks must fit on a multiprocessor, so that one multiplies while the other waits or writes its sums.
    constexpr int64_t two_blocks = 2 * sizeof(Slices<Bf16, MatmulForm::a_bt, 64>);
    grouped_matmul_sm80(gpu, *this, gpu.facts().shared_bytes < two_blocks);
}

}  // namespace titanite
