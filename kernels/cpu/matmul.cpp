// The output is cut into tiles, and a thread computes one tile over the whole depth. The tiles of all experts go into
// one list, so that a busy expert does not hold up the rest. Multiply-adds are the limit.
#include "kernels/matmul.h"

#include <omp.h>

#include <cstring>
#include <span>

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/threads.h"

namespace titanite {
namespace {

constexpr int64_t largest_tile = 1 << 20;  // elements
constexpr int64_t least_work = 1 << 19;    // multiply-adds that are worth a thread
constexpr int64_t band = 256;              // columns enough to pay for reading a once more

struct Tile {
    const Matmul* op;
    int64_t row, rows;
    int64_t column, columns;

    int64_t work() const { return rows * columns * op->depth(); }

    // Each tile packs its own columns of b, and a's rows only if they are transposed. If they are not, cutting the
    // columns into bands costs nothing, and evens out the threads' work.
    int64_t free_cuts() const { return op->form == MatmulForm::at_b ? 1 : columns / band; }
};

// Into about `parts` equal tiles. Once the free cuts are spent, square tiles pack the least for their work.
void cut(const Tile& tile, int64_t parts, std::vector<Tile>& tiles) {
    if (parts <= 1 || std::max(tile.rows, tile.columns) <= 64) return tiles.push_back(tile);
    Tile first = tile;
    Tile second = tile;
    if (tile.free_cuts() > 1 || tile.columns > tile.rows) {
        first.columns = round_up(tile.columns * (parts / 2) / parts, 64);
        second.column += first.columns;
        second.columns -= first.columns;
    } else {
        first.rows = round_up(tile.rows * (parts / 2) / parts, 16);
        second.row += first.rows;
        second.rows -= first.rows;
    }
    cut(first, parts / 2, tiles);
    cut(second, parts - parts / 2, tiles);
}

template <class In, class Out>
void compute(const Tile& tile) {
    const Matmul& op = *tile.op;
    const cpu::Operand<In> a{op.a.data<In>(), op.a.stride(), op.form == MatmulForm::at_b};
    const cpu::Operand<In> b{op.b.data<In>(), op.b.stride(), op.form == MatmulForm::a_bt};
    const cpu::GemmOutput<Out> c{op.out.row<Out>(tile.row) + tile.column, op.out.stride(), op.add, op.scale,
                                 op.bias ? op.bias.data<Out>() + tile.column : nullptr};
    cpu::gemm(c, a.at(tile.row, 0), b.at(0, tile.column), tile.rows, tile.columns, op.depth());
}

void compute_all(std::span<const Matmul> ops) {
    int64_t work = 0;
    for (const Matmul& op : ops) work += op.out.size() * op.depth();
    // Experts differ in size, so there each thread's share is made of several tiles.
    const int64_t share = divide_up(work, omp_get_max_threads() * (ops.size() > 1 ? 4 : 1));

    thread_local std::vector<Tile> list;
    std::vector<Tile>& tiles = list;  // the other threads must see this thread's list
    tiles.clear();
    for (const Matmul& op : ops) {
        if (op.depth() == 0 && !op.add) {  // a rank's share of a narrow layer can be nothing
            EXPECT(!op.bias);
            for (int64_t row = 0; row < op.out.rows(); row++)
                std::memset(op.out.slice_rows(row, 1).address(), 0, op.out.slice_rows(row, 1).bytes());
        }
        const Tile whole{&op, 0, op.out.rows(), 0, op.out.columns()};
        if (whole.work() == 0) continue;
        const int64_t wanted = std::max(whole.free_cuts(), divide_up(op.out.size(), largest_tile));
        const int64_t parts = round_up(wanted, divide_up(whole.work(), share));
        cut(whole, std::min(parts, divide_up(whole.work(), least_work)), tiles);
    }
    std::sort(tiles.begin(), tiles.end(), [](const Tile& a, const Tile& b) { return a.work() > b.work(); });
    cpu::parallel_for(std::ssize(tiles), [&](int64_t i) {
        const Matmul& op = *tiles[i].op;
        with_float_type(op.a.dtype(), [&]<class T>(T) {
            op.out.dtype() == DType::fp32 ? compute<T, float>(tiles[i]) : compute<T, T>(tiles[i]);
        });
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
