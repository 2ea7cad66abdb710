// The output is cut into tiles, and a thread computes one tile over the whole depth. The tiles of all experts go into
// one list, so that a busy expert does not hold up the rest. Multiply-adds are the limit.
#include "kernels/matmul.h"

#include <omp.h>

#include <cstring>
#include <span>

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"

namespace titanite {
namespace {

constexpr int64_t largest_tile = 1 << 20;  // elements
constexpr int64_t least_work = 1 << 19;    // multiply-adds that are worth a thread

struct Tile {
    const Matmul* op;
    int64_t row, rows;
    int64_t column, columns;

    int64_t work() const { return rows * columns * op->depth(); }
};

// Halves a tile across its longer side until it is small enough. Square tiles read the least for their work.
void cut(const Tile& tile, int64_t most_work, std::vector<Tile>& tiles) {
    const bool small = tile.work() <= most_work && tile.rows * tile.columns <= largest_tile;
    if (small || std::max(tile.rows, tile.columns) <= 32) return tiles.push_back(tile);
    Tile first = tile;
    Tile second = tile;
    if (tile.rows >= tile.columns) {
        first.rows = round_up(tile.rows / 2, 8);
        second.row += first.rows;
        second.rows -= first.rows;
    } else {
        first.columns = round_up(tile.columns / 2, 16);
        second.column += first.columns;
        second.columns -= first.columns;
    }
    cut(first, most_work, tiles);
    cut(second, most_work, tiles);
}

// Rounds fp32 sums to the output's type, scaling them and adding the bias or what was there on the way.
template <class Out>
void store(const Tile& tile, const float* sums, int64_t stride) {
    const Matmul& op = *tile.op;
    for (int64_t row = 0; row < tile.rows; row++, sums += stride) {
        Out* out = op.out.row<Out>(tile.row + row) + tile.column;
        const Out* addend = op.bias ? op.bias.data<Out>() + tile.column : op.accumulates() ? out : nullptr;
        const float scale = op.scale;
        if (addend == nullptr) {
#pragma omp simd
            for (int64_t i = 0; i < tile.columns; i++) out[i] = narrow<Out>(scale * sums[i]);
            continue;
        }
#pragma omp simd
        for (int64_t i = 0; i < tile.columns; i++) out[i] = narrow<Out>(scale * sums[i] + widen(addend[i]));
    }
}

template <class T>
void compute(const Tile& tile) {
    const Matmul& op = *tile.op;
    const bool transpose_a = op.product == Product::at_b;
    const bool transpose_b = op.product == Product::a_bt;
    const cpu::Operand<T> a{transpose_a ? op.a.data<T>() + tile.row : op.a.row<T>(tile.row), op.a.stride(),
                            transpose_a};
    const cpu::Operand<T> b{transpose_b ? op.b.row<T>(tile.column) : op.b.data<T>() + tile.column, op.b.stride(),
                            transpose_b};
    if (op.out.dtype() == DType::fp32 && op.scale == 1) {
        float* out = op.out.row<float>(tile.row) + tile.column;
        cpu::gemm({out, op.out.stride(), op.accumulates()}, a, b, tile.rows, tile.columns, op.depth());
        if (op.bias) store<float>(tile, out, op.out.stride());
    } else {
        thread_local cpu::Scratch scratch;
        const int64_t stride = cpu::cache_friendly_stride(tile.columns);
        float* sums = scratch.get(tile.rows * stride);
        cpu::gemm({sums, stride, false}, a, b, tile.rows, tile.columns, op.depth());
        with_float_type(op.out.dtype(), [&]<class Out>(Out) { store<Out>(tile, sums, stride); });
    }
}

void compute_all(std::span<const Matmul> ops) {
    int64_t work = 0;
    for (const Matmul& op : ops) work += op.out.size() * op.depth();
    const int64_t share = work / (2 * omp_get_max_threads());  // two tiles a thread even out most of the waiting

    thread_local std::vector<Tile> list;
    std::vector<Tile>& tiles = list;  // the other threads must see this thread's list
    tiles.clear();
    for (const Matmul& op : ops) {
        if (op.depth() == 0 && !op.accumulates()) {  // a rank's share of a narrow layer can be nothing
            EXPECT(!op.bias);
            for (int64_t row = 0; row < op.out.rows(); row++)
                std::memset(op.out.slice_rows(row, 1).address(), 0, op.out.slice_rows(row, 1).bytes());
        }
        const Tile whole{&op, 0, op.out.rows(), 0, op.out.columns()};
        if (whole.work() > 0) cut(whole, std::max(least_work, share + share / 4), tiles);
    }
    std::sort(tiles.begin(), tiles.end(), [](const Tile& a, const Tile& b) { return a.work() > b.work(); });
    cpu::parallel_for(std::ssize(tiles), [&](int64_t i) {
        with_float_type(tiles[i].op->a.dtype(), [&]<class T>(T) { compute<T>(tiles[i]); });
    });
}

}  // namespace

void Matmul::cpu() const { compute_all({this, 1}); }

void GroupedMatmul::cpu() const {
    thread_local std::vector<Matmul> parts;
    const int32_t* starts = offsets.data<int32_t>();
    for (int64_t e = 0; e < experts(); e++) parts.push_back(part(e, starts[e], starts[e + 1] - starts[e]));
    compute_all(parts);
    parts.clear();
}

}  // namespace titanite
