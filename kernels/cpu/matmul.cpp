// The output is cut into tiles, and a thread computes one tile over the whole depth. The tiles of all experts go into
// one list, so that a busy expert does not hold up the rest. Multiply-adds are the limit.
#include "kernels/matmul.h"

#include <omp.h>

#include <atomic>
#include <cstring>
#include <span>

#include "kernels/cpu/gemm.h"
#include "kernels/cpu/threads.h"
#include "kernels/lora_matmul.h"

namespace titanite {
namespace {

constexpr int64_t largest_tile = 1 << 20;  // elements
constexpr int64_t least_work = 1 << 19;    // multiply-adds that are worth a thread
constexpr int64_t band = 512;              // columns enough to pay for reading a once more

// A matmul, and perhaps a thin one that adds to the same numbers.
struct Job : Matmul {
    Matmul thin;
};

struct Tile {
    const Job* op;
    int64_t row, rows;
    int64_t column, columns;
    bool taken = false;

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

template <class In>
std::pair<cpu::Operand<In>, cpu::Operand<In>> operands_of(const Matmul& op, const Tile& tile) {
    const cpu::Operand<In> a{op.a.data<In>(), op.a.stride(), op.form == MatmulForm::at_b};
    const cpu::Operand<In> b{op.b.data<In>(), op.b.stride(), op.form == MatmulForm::a_bt};
    return {a.at(tile.row, 0), b.at(0, tile.column)};
}

template <class In, class Out>
cpu::Gemm<In, Out> gemm_of(const Tile& tile) {
    const Job& op = *tile.op;
    const auto [a, b] = operands_of<In>(op, tile);
    const cpu::GemmOutput<Out> c{op.out.row<Out>(tile.row) + tile.column, op.out.stride(), op.add, op.scale,
                                 op.bias ? op.bias.data<Out>() + tile.column : nullptr};
    cpu::ThinMatmul<In> thin{.k = op.thin.depth(), .scale = op.thin.scale};
    if (thin.k > 0) std::tie(thin.a, thin.b) = operands_of<In>(op.thin, tile);
    return {c, a, b, tile.rows, tile.columns, op.depth(), thin};
}

// The tiles are dealt out to the threads, so that each knows its next one. A thread that has done its own takes those
// that the others have not started, from the end.
template <class In, class Out>
void compute(std::span<Tile> tiles) {
    const int64_t count = std::ssize(tiles), hands = std::min<int64_t>(count, omp_get_max_threads());
    cpu::parallel_for(hands, [&](int64_t hand) {
        const auto take = [&](int64_t i, int64_t then) {
            const std::atomic_ref taken(tiles[i].taken);
            if (taken || taken.exchange(true)) return;
            if (then >= count) return cpu::gemm(gemm_of<In, Out>(tiles[i]));
            const auto next = gemm_of<In, Out>(tiles[then]);
            cpu::gemm(gemm_of<In, Out>(tiles[i]), &next);
        };
        for (int64_t i = hand; i < count; i += hands) take(i, i + hands);
        for (int64_t i = count - 1; i >= hands; i--) take(i, count);
    });
}

void compute_all(std::span<const Job> ops, int64_t tiles_a_thread = 1) {
    int64_t work = 0;
    for (const Matmul& op : ops) work += op.out.size() * op.depth();
    const int64_t share = divide_up(work, omp_get_max_threads() * tiles_a_thread);

    thread_local std::vector<Tile> list;
    std::vector<Tile>& tiles = list;  // the other threads must see this thread's list
    tiles.clear();
    for (const Job& op : ops) {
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
    if (tiles.empty()) return;
    std::sort(tiles.begin(), tiles.end(), [](const Tile& a, const Tile& b) { return a.work() > b.work(); });
    with_float_type(ops[0].a.dtype(), [&]<class T>(T) {
        ops[0].out.dtype() == DType::fp32 ? compute<T, float>(tiles) : compute<T, T>(tiles);
    });
}

}  // namespace

void Matmul::cpu() const { compute_all(std::array{Job{*this}}); }

void GroupedMatmul::cpu() const {
    thread_local std::vector<Job> parts;
    const int32_t* starts = offsets.data<int32_t>();
    for (int64_t e = 0; e < experts(); e++) parts.push_back({part(e, starts[e], starts[e + 1] - starts[e])});
    compute_all(parts, 4);  // experts differ in size
    parts.clear();
}

// The columns are cut where the terms start and end.
void LoraMatmul::cpu() const {
    std::vector<Job> jobs;
    int64_t done = 0;
    const auto go_up_to = [&](int64_t end, const Matmul& thin) {
        const int64_t first = std::exchange(done, end), count = end - first;
        Job& job = jobs.emplace_back(Job{frozen, thin});
        job.out = frozen.out.slice_columns(first, count);
        job.b =
            frozen.form == MatmulForm::a_bt ? frozen.b.slice_rows(first, count) : frozen.b.slice_columns(first, count);
        if (frozen.bias) job.bias = frozen.bias.slice_rows(first, count);
    };
    for (const LoraTerms::Term& term : terms.list) {
        go_up_to(term.outputs.first, {});
        go_up_to(term.outputs.end(), terms.matmul(term, frozen.out, frozen.form));
    }
    go_up_to(frozen.out.columns(), {});
    compute_all(jobs);
    for (const Job& job : jobs) {
        if (job.depth() == 0 && job.thin.out) job.thin.cpu();  // there were no sums to add it to
    }
}

}  // namespace titanite
