// A thread owns a vec of channels in a tile of one sequence's tokens. It walks down them with the last few rows in its
// registers, so each is read about once. Memory bandwidth is the limit.
#include "kernels/conv.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/tile.cuh"

namespace titanite {
namespace {

using namespace cuda;

constexpr int tile_tokens = 32;

template <class T>
struct ConvInputs {
    Matrix<const T> x;
    Matrix<const T> weight;
    const int32_t* offsets;
    int sequences;
};

// A vec for each tap, the oldest first. A filter with fewer taps has zeros for its oldest.
template <int n, int taps>
struct Taps {
    __device__ void push(const Vec<n>& newest) {
#pragma unroll
        for (int j = 0; j + 1 < taps; j++) vecs[j] = vecs[j + 1];
        vecs[taps - 1] = newest;
    }

    Vec<n> vecs[taps];
};

template <class T, int n, int taps>
struct Filter {
    __device__ Filter(const ConvInputs<T>& in, int64_t first_channel) : column(first_channel) {
        const auto missing = static_cast<int>(taps - in.weight.columns);
#pragma unroll
        for (int j = 0; j < taps; j++) {
            for (int i = 0; i < n; i++)
                weights.vecs[j][i] = j < missing ? 0 : load<1>(in.weight[column + i] + j - missing)[0];
        }
    }

    // Goes to a tile, and takes in the rows before it.
    __device__ void start(const ConvInputs<T>& in, int number) {
        const GroupTile tile = find_group_tile(in.offsets, in.sequences, tile_tokens, number);
        const int sequence_start = in.offsets[tile.group];
        sequence_end = in.offsets[tile.group + 1];
        first = sequence_start + min(tile.first, sequence_end - sequence_start);
        end = min(first + tile_tokens, sequence_end);
#pragma unroll
        for (int back = taps - 1; back > 0; back--)
            x.push(first - back >= sequence_start ? load<n>(in.x[first - back] + column) : Vec<n>{});
    }

    // Takes in the next row, and returns its sum before the SiLU.
    __device__ Vec<n> next(const ConvInputs<T>& in, int token) {
        x.push(load<n>(in.x[token] + column));
        Vec<n> before;
#pragma unroll
        for (int j = 0; j < taps; j++) {
            for (int i = 0; i < n; i++) before[i] += weights.vecs[j][i] * x.vecs[j][i];
        }
        return before;
    }

    int64_t column;
    int first = 0;
    int end = 0;
    int sequence_end = 0;
    Taps<n, taps> weights;
    Taps<n, taps> x;
};

// The grid has a row of blocks across the channels for each of `bands`.
__device__ int64_t my_column(int bands, int n) { return (blockIdx.x / bands * int64_t{blockDim.x} + threadIdx.x) * n; }

template <class T, int n, int taps>
__global__ void conv_kernel(Matrix<T> out, ConvInputs<T> in, int tiles) {
    if (my_column(tiles, n) >= out.columns) return;
    Filter<T, n, taps> filter(in, my_column(tiles, n));
    filter.start(in, static_cast<int>(blockIdx.x % tiles));
#pragma unroll 4
    for (int token = filter.first; token < filter.end; token++) {
        if (token + 8 < filter.end) prefetch(in.x[token + 8] + filter.column);
        Vec<n> y = filter.next(in, token);
        for (int i = 0; i < n; i++) y[i] *= sigmoid(y[i]);
        store(out[token] + filter.column, y);
    }
}

// A row of dx needs dbefore of the next taps - 1, so it is written that much later, and a tile runs that far into the
// next. The tiles are dealt out to bands, each of which leaves its part of dweight in its row of `parts`.
template <class T, int n, int taps>
__global__ void __launch_bounds__(tile_threads)
    conv_backward_kernel(Matrix<T> dx, Matrix<float> parts, Matrix<const T> dy, ConvInputs<T> in, int tiles) {
    const auto bands = static_cast<int>(parts.rows), band = static_cast<int>(blockIdx.x % bands);
    if (my_column(bands, n) >= dx.columns) return;
    Filter<T, n, taps> filter(in, my_column(bands, n));
    Taps<n, taps> dbefore, dweight;
    for (int tile = band; tile < tiles; tile += bands) {
        filter.start(in, tile);
        for (int token = filter.first; token < filter.end + taps - 1; token++) {
            if (token + 4 < filter.sequence_end) {
                prefetch(in.x[token + 4] + filter.column);
                prefetch(dy[token + 4] + filter.column);
            }
            Vec<n> slope;
            if (token < filter.sequence_end) {
                const Vec<n> before = filter.next(in, token);
                slope = load<n>(dy[token] + filter.column);
                for (int i = 0; i < n; i++) {
                    const float s = sigmoid(before[i]);
                    slope[i] *= s * (1 + before[i] * (1 - s));
                }
            }
            dbefore.push(slope);
            Vec<n> din;
#pragma unroll
            for (int j = 0; j < taps; j++) {
                for (int i = 0; i < n; i++) {
                    if (token < filter.end) dweight.vecs[j][i] += slope[i] * filter.x.vecs[j][i];
                    din[i] += filter.weights.vecs[j][i] * dbefore.vecs[taps - 1 - j][i];
                }
            }
            if (token - (taps - 1) >= filter.first) store(dx[token - (taps - 1)] + filter.column, din);
        }
    }
    const auto missing = static_cast<int>(taps - in.weight.columns);
#pragma unroll
    for (int j = 0; j < taps; j++) {
        for (int i = 0; i < n; i++) {
            if (j >= missing) parts[band][(filter.column + i) * in.weight.columns + j - missing] = dweight.vecs[j][i];
        }
    }
}

template <class T, int n, int taps>
struct ConvForm {};

// Calls body(ConvForm<T, n, taps>{}, the inputs, how many blocks it takes to cross the channels). Longer vecs than 4
// would take too many registers.
template <class Body>
void with_conv_form(const ConvForward& op, const Tensor& also, const Body& body) {
    const int64_t width = op.x.columns();
    with_float_type(op.x.dtype(), [&]<class T>(T) {
        const ConvInputs<T> in{op.x, op.weight, op.offsets.data<int32_t>(), static_cast<int>(op.offsets.size() - 1)};
        if (op.weight.columns() <= 4 && divides_into(4, width, reads(op.out, op.x, also)))
            return body(ConvForm<T, 4, 4>{}, in, divide_up(width, 4 * tile_threads));
        body(ConvForm<T, 1, ConvForward::most_taps>{}, in, divide_up(width, tile_threads));
    });
}

}  // namespace

void ConvForward::cuda(Gpu& gpu) const {
    const int64_t tiles = count_group_tiles(x.rows(), offsets.size() - 1, tile_tokens);
    with_conv_form(
        *this, {}, [&]<class T, int n, int taps>(ConvForm<T, n, taps>, const ConvInputs<T>& in, int64_t across) {
            launch<conv_kernel<T, n, taps>>(gpu, {tiles * across, tile_threads}, out, in, static_cast<int>(tiles));
        });
}

void ConvBackward::cuda(Gpu& gpu) const {
    const int64_t tiles = count_group_tiles(x.rows(), offsets.size() - 1, tile_tokens);
    const int64_t bands = std::min<int64_t>({tiles, 128, std::max<int64_t>(1, (8 << 20) / weight.size())});
    const Tensor parts = gpu.scratch(DType::fp32, bands, weight.size());
    with_conv_form({dy, x, weight, offsets}, dx,
                   [&]<class T, int n, int taps>(ConvForm<T, n, taps>, const ConvInputs<T>& in, int64_t across) {
                       launch<conv_backward_kernel<T, n, taps>>(gpu, {bands * across, tile_threads}, dx, parts, dy, in,
                                                                static_cast<int>(tiles));
                   });
    finish_sums(gpu, parts, dweight);
}

}  // namespace titanite
