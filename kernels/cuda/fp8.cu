// Rounding to FP8, fused with whatever makes the numbers. One launch works them out to find amax, and a second works
// them out again to round them, which moves no more bytes than storing them in between.
//
// A thread owns patches of 8 x 8, and so transposes in its own registers. A warp's patches are 8 across and 4 down: it
// reads runs of 128 bytes, and writes runs of 64 and 32. Memory bandwidth is the limit.
#include <cuda_fp8.h>

#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/round.cuh"
#include "kernels/fp8.h"

namespace titanite {
namespace {

using namespace cuda;

constexpr int side = 8;
constexpr int patches_across = 8;  // in a block's tile
constexpr int patches_down = 16;
constexpr int block_threads = patches_across * patches_down;

// --- The sources. Each makes 8 neighbouring numbers of a row, for each of the result's `parts` that lie side by side.

template <bool aligned>
struct Stored {
    static constexpr int parts = 1;

    __device__ void make(Vec<side>* out, int64_t row, int64_t column) const {
        if constexpr (aligned) {
            out[0] = load<side>(x[row] + column);
        } else {
            for (int i = 0; i < side; i++) out[0][i] = column + i < x.columns ? load<1>(x[row] + column + i)[0] : 0;
        }
    }

    Matrix<const Bf16> x;
};

struct Swiglu {
    static constexpr int parts = 1;

    __device__ void make(Vec<side>* out, int64_t row, int64_t column) const {
        const Vec<side> gate = load<side>(gate_up[row] + column);
        const Vec<side> up = load<side>(gate_up[row] + gate_up.columns / 2 + column);
        for (int i = 0; i < side; i++) out[0][i] = round_to_bf16(gate[i] * sigmoid(gate[i]) * up[i]);
    }

    Matrix<const Bf16> gate_up;
};

struct SwigluGradients {
    static constexpr int parts = 2;

    __device__ void make(Vec<side>* out, int64_t row, int64_t column) const {
        const Vec<side> gate = load<side>(gate_up[row] + column);
        const Vec<side> up = load<side>(gate_up[row] + dy.columns + column);
        const Vec<side> dout = load<side>(dy[row] + column);
        for (int i = 0; i < side; i++) {
            const float s = sigmoid(gate[i]);
            out[0][i] = round_to_bf16(dout[i] * up[i] * s * (1 + gate[i] * (1 - s)));
            out[1][i] = round_to_bf16(dout[i] * gate[i] * s);
        }
    }

    Matrix<const Bf16> dy;
    Matrix<const Bf16> gate_up;
};

// --- The two passes. Blocks take the tiles of one part in turn.

struct Tiles {
    __device__ Place my_patch(unsigned tile) const {
        return {(int64_t{tile / across} * patches_down + threadIdx.x / patches_across) * side,
                (int64_t{tile % across} * patches_across + threadIdx.x % patches_across) * side};
    }

    int64_t rows;
    int64_t columns;
    int64_t padded_columns;
    unsigned across;
    unsigned count;
};

// A patch that hangs over the last row repeats it, so that no branch stands between its loads.
template <class Source>
__global__ void __launch_bounds__(block_threads) fp8_amax_kernel(float* of_block, Source source, Tiles tiles) {
    float amax = 0;
    for (unsigned tile = blockIdx.x; tile < tiles.count; tile += gridDim.x) {
        const auto [top, left] = tiles.my_patch(tile);
        if (top >= tiles.rows || left >= tiles.columns) continue;
#pragma unroll
        for (int r = 0; r < side; r++) {
            Vec<side> numbers[Source::parts];
            source.make(numbers, min(top + r, tiles.rows - 1), left);
            for (int i = 0; i < Source::parts * side; i++) amax = fmaxf(amax, fabsf(numbers[i / side][i % side]));
        }
    }
    amax = block_reduce<Max>(amax);
    if (threadIdx.x == 0) of_block[blockIdx.x] = amax;
}

template <Fp8Format format>
__device__ uint64_t to_bytes(const Vec<side>& numbers, float factor) {
    uint64_t bytes = 0;
    for (int i = 0; i < side; i += 2) {
        const uint64_t pair = __nv_cvt_float2_to_fp8x2({numbers[i] * factor, numbers[i + 1] * factor}, __NV_SATFINITE,
                                                       format == Fp8Format::e4m3 ? __NV_E4M3 : __NV_E5M2);
        bytes |= pair << 8 * i;
    }
    return bytes;
}

__device__ __forceinline__ void store_patch(const Matrix<uint8_t>& values, const Matrix<uint8_t>& transposed,
                                            const uint64_t (&patch)[side], int64_t top, int64_t left) {
#pragma unroll
    for (int line = 0; line < side; line++) {
        if (values) *reinterpret_cast<uint64_t*>(values[top + line] + left) = patch[line];
        if (!transposed) continue;
        uint64_t column = 0;
#pragma unroll
        for (int r = 0; r < side; r++) column |= (patch[r] >> 8 * line & 0xff) << 8 * r;
        *reinterpret_cast<uint64_t*>(transposed[left + line] + top) = column;
    }
}

// It starts from the last tile, which the first pass has left in the L2 cache.
template <Fp8Format format, class Source>
__global__ void __launch_bounds__(block_threads)
    fp8_round_kernel(Matrix<uint8_t> values, Matrix<uint8_t> transposed, float* scale, const float* of_block,
                     Source source, Tiles tiles) {
    float amax = 0;
    for (unsigned block = threadIdx.x; block < gridDim.x; block += block_threads) amax = fmaxf(amax, of_block[block]);
    const float factor = fp8_factor(block_reduce<Max>(amax), format);
    if (thread_index() == 0) *scale = 1 / factor;

    for (unsigned turn = blockIdx.x; turn < tiles.count; turn += gridDim.x) {
        const auto [top, left] = tiles.my_patch(tiles.count - 1 - turn);
        if (top >= Fp8Matrix::padded(tiles.rows) || left >= tiles.padded_columns) continue;
        uint64_t patches[Source::parts][side];
#pragma unroll
        for (int r = 0; r < side; r++) {
            const bool is_padding = top + r >= tiles.rows || left >= tiles.columns;
            Vec<side> numbers[Source::parts];
            source.make(numbers, min(top + r, tiles.rows - 1), left < tiles.columns ? left : 0);
#pragma unroll
            for (int part = 0; part < Source::parts; part++)
                patches[part][r] = to_bytes<format>(numbers[part], factor) & (is_padding ? 0 : UINT64_MAX);
        }
#pragma unroll
        for (int part = 0; part < Source::parts; part++)
            store_patch(values, transposed, patches[part], top, part * tiles.columns + left);
    }
}

template <Fp8Format format, class Source>
void round_to_fp8(Gpu& gpu, const Fp8Matrix& out, const Source& source) {
    Tiles tiles{out.rows, out.columns / Source::parts, Fp8Matrix::padded(out.columns) / Source::parts};
    tiles.across = divide_up(tiles.padded_columns, patches_across * side);
    tiles.count = tiles.across * divide_up(out.rows, patches_down * side);
    // Whole waves, whether 2, 3, 4 or 6 blocks fit on a multiprocessor. An empty matrix still gets its scale.
    const Shape shape{std::clamp<int64_t>(tiles.count, 1, 12 * gpu.facts().multiprocessors), block_threads,
                      reduce_bytes};
    const Tensor of_block = gpu.scratch(DType::fp32, shape.blocks);
    launch<fp8_amax_kernel<Source>>(gpu, shape, of_block.data<float>(), source, tiles);
    launch<fp8_round_kernel<format, Source>>(gpu, shape, out.values, out.transposed, out.scale.data<float>(),
                                             of_block.data<float>(), source, tiles);
}

template <Fp8Format format>
void cast_to_fp8(Gpu& gpu, const Fp8Matrix& out, const Tensor& x) {
    if (divides_into(side, x.columns(), reads(x))) return round_to_fp8<format>(gpu, out, Stored<true>{x});
    round_to_fp8<format>(gpu, out, Stored<false>{x});
}

}  // namespace

void Fp8Cast::cuda(Gpu& gpu) const {
    if (out.format == Fp8Format::e4m3) return cast_to_fp8<Fp8Format::e4m3>(gpu, out, x);
    cast_to_fp8<Fp8Format::e5m2>(gpu, out, x);
}

void Fp8Swiglu::cuda(Gpu& gpu) const {
    EXPECT(divides_into(side, out.columns, reads(gate_up)));
    round_to_fp8<Fp8Format::e4m3>(gpu, out, Swiglu{gate_up});
}

void Fp8SwigluBackward::cuda(Gpu& gpu) const {
    EXPECT(divides_into(side, dy.columns(), reads(dy, gate_up)));
    round_to_fp8<Fp8Format::e5m2>(gpu, dgate_up, SwigluGradients{dy, gate_up});
}

}  // namespace titanite
