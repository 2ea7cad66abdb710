// The matmuls of the experts' adapters, which scale their result or add to it. One of their sides is LoRA's rank, so
// memory is the limit, and tiles are small: a block owns 64 x 64 of one expert's result, and each warp a quarter.
#include "kernels/cuda/grouped_matmul.h"
#include "kernels/cuda/warp_matmul.cuh"

namespace titanite {
namespace {

using namespace cuda;

constexpr int side = 64;
constexpr int slice = 32;

template <class T, MatmulForm form>
struct Slices {
    Tile<T, side, slice> a[2];
    std::conditional_t<form == MatmulForm::a_b, Tile<T, slice, side>, Tile<T, side, slice>> b[2];
};

template <MatmulForm form, class T>
__global__ void __launch_bounds__(tile_threads)
    grouped_low_rank_kernel(Matrix<T> out, Matrix<const T> a, Matrix<const T> b, const int32_t* offsets, int experts,
                            float scale, bool add) {
    const auto across = static_cast<unsigned>(divide_up(out.columns, side));
    const int column = static_cast<int>(blockIdx.x % across) * side;
    const GroupTile tile = find_group_tile(offsets, experts, side, static_cast<int>(blockIdx.x / across));
    const int rows = offsets[tile.group + 1] - offsets[tile.group] - tile.first;
    if (rows <= 0) return;
    const int64_t row = offsets[tile.group] + tile.first;
    const auto matrix_rows = static_cast<int>(b.rows / experts);
    const auto x = window(a, row, rows, 0, static_cast<int>(a.columns));
    const auto w = window(b, int64_t{tile.group} * matrix_rows, matrix_rows, 0, static_cast<int>(b.columns));
    const int warp_row = warp() / 2 * (side / 2);
    const int warp_column = warp() % 2 * (side / 2);
    const auto mine = window(out, row, rows, 0, static_cast<int>(out.columns)).from(warp_row, column + warp_column);

    auto& slices = shared_tiles<Slices<T, form>>();
    Sums<side / 2, side / 2> sums;
    pipeline(
        static_cast<int>(divide_up(a.columns, slice)),
        [&](int step, int which) {
            slices.a[which].fetch(x.from(0, step * slice));
            slices.b[which].fetch(form == MatmulForm::a_bt ? w.from(column, step * slice)
                                                           : w.from(step * slice, column));
        },
        [&](int /*step*/, int which) {
            if (mine.has(0, 0)) multiply<form>(sums, slices.a[which], slices.b[which], warp_row, warp_column);
        });
    sums.for_each([&](float& sum, Spot at) {
        sum *= scale;
        if (add && mine.has(at.row, at.column)) sum += load<1>(mine.at(at.row, at.column))[0];
    });
    sums.write(mine);
}

template <MatmulForm form, class T>
void start(Gpu& gpu, const GroupedMatmul& op) {
    const int64_t tiles = count_group_tiles(op.a.rows(), op.experts(), side) * divide_up(op.out.columns(), side);
    launch<grouped_low_rank_kernel<form, T>>(gpu, {tiles, tile_threads, sizeof(Slices<T, form>)}, op.out, op.a, op.b,
                                             op.offsets.data<int32_t>(), op.experts(), op.scale, op.add);
}

}  // namespace

void cuda::grouped_low_rank(Gpu& gpu, const GroupedMatmul& op) {
    with_float_type(op.a.dtype(), [&]<class T>(T) {
        op.form == MatmulForm::a_bt ? start<MatmulForm::a_bt, T>(gpu, op) : start<MatmulForm::a_b, T>(gpu, op);
    });
}

}  // namespace titanite
