#include "parallel/optim/muon_round.h"

#include "kernels/elementwise.h"

namespace titanite {
namespace {

constexpr int64_t least_round = 1 << 23;      // elements: enough to batch the adapters of many layers
constexpr int64_t matrices_for_each = 3;      // in a round, of the largest, so that the ranks' shares come out even
constexpr int64_t least_unbatched = 1 << 22;  // the elements of a matrix that fills a GPU by itself
constexpr int64_t largest_stack = 1 << 26;

// Proportional to the arithmetic of orthogonalizing one.
double work_of(const MatrixRun& run) {
    const auto shorter = static_cast<double>(std::min(run.rows, run.columns));
    return shorter * shorter * (2 * static_cast<double>(std::max(run.rows, run.columns)) + shorter);
}

// How TP has cut a matrix's rows or columns.
Cuts tp_cuts_of(const Param& param, int64_t side, int ranks) {
    if (param.matrices.tp_cut == TpCut::evenly) return Cuts::even(side, ranks);
    Cuts cuts;
    for (int rank = 0; rank < ranks; rank++) cuts.bounds.push_back(share_of(side, ranks, rank).end());
    return cuts;
}

// A tensor may be several slices, which then follow each other.
std::vector<MatrixRun> runs_of(const ShardState& state, const Param& param) {
    const Group& tp = state.buffer->mesh().tp();
    std::vector<MatrixRun> runs;
    int64_t offset = param.offset;
    for (auto slice = param.slices.begin(); slice != param.slices.end();) {
        const TensorSlice& tensor = *slice;
        int64_t size = 0;
        for (; slice != param.slices.end() && slice->name == tensor.name; ++slice) size += slice->size();
        const int64_t whole = tensor.whole_size() / param.matrices.in_tensor, columns = tensor.whole_columns();
        MatrixRun run{&state, &param, offset, size / whole, whole / columns, columns, 1, {{0, whole}}};
        offset += size;
        if (param.matrices.tp_cut != TpCut::none) {
            run.count = 1;
            run.height = tensor.is_cut_by_columns ? run.rows : 1;
            run.widths = tensor.is_cut_by_columns ? tp_cuts_of(param, columns, tp.size())
                                                  : tp_cuts_of(param, run.rows, tp.size()).times(columns);
            EXPECT(size == run.height * run.widths[tp.index()].count);
        } else if (!runs.empty() && runs.back().rows == run.rows) {
            runs.back().count += run.count;
            continue;
        }
        if (run.count > 0) runs.push_back(std::move(run));  // it may be another rank's expert
    }
    return runs;
}

// The runs of a round that is still being filled.
struct OpenRound {
    void add(MatrixRun run) {
        elements += run.count * run.rows * run.columns;
        largest = std::max(largest, run.rows * run.columns);
        runs.push_back(std::move(run));
    }

    bool is_full() const {
        if (runs.empty()) return false;
        const ShardGroups& groups = runs[0].state->buffer->groups();
        const int ranks = groups.replicas.size() * groups.shards.size() * runs[0].widths.size();
        return elements >= std::max(least_round, matrices_for_each * ranks * largest);
    }

    std::vector<MatrixRun> runs;
    int64_t elements = 0;
    int64_t largest = 0;
};

}  // namespace

std::vector<MuonRound> plan_muon_rounds(std::span<const ShardState* const> shards) {
    std::vector<MuonRound> rounds;
    std::map<std::pair<int, bool>, OpenRound> open;  // by who shards the matrices, and whether TP cuts them
    for (const ShardState* state : shards) {
        for (const Param& param : state->buffer->params()) {
            OpenRound& round = open[{state->buffer->kind().parts, param.matrices.tp_cut != TpCut::none}];
            for (MatrixRun& run : runs_of(*state, param)) round.add(std::move(run));
        }
        for (auto& [key, round] : open) {
            if (round.is_full() || (state == shards.back() && !round.runs.empty()))
                rounds.emplace_back(std::exchange(round, {}).runs);
        }
    }
    return rounds;
}

// The matrices are lined up by shape, so that those of a rank can be batched, and the line is cut by its work.
MuonRound::MuonRound(std::vector<MatrixRun> runs)
    : first_buffer_(runs[0].state->buffer),
      groups_(first_buffer_->groups()),
      tp_(runs[0].widths.size() > 1 ? &first_buffer_->mesh().tp() : nullptr),
      by_replica_{std::vector<int64_t>(groups_.replicas.size() + 1)},
      among_shards_(groups_.shards) {
    if (tp_ != nullptr) among_tp_ = Route(*tp_);
    std::ranges::stable_sort(runs, {}, [](const MatrixRun& run) { return std::pair(run.rows, run.columns); });
    const int tp_ranks = runs[0].widths.size(), shards = groups_.shards.size();
    const int ranks = groups_.replicas.size() * shards * tp_ranks;
    double total = 0, done = 0;
    for (const MatrixRun& run : runs) total += static_cast<double>(run.count) * work_of(run);

    for (MatrixRun& run : runs) {
        const int64_t count = run.count;
        const auto owner_of = [&](int64_t matrix) {
            const double middle = done + (static_cast<double>(matrix) + 0.5) * work_of(run);
            return std::min(ranks - 1, static_cast<int>(middle / total * ranks));
        };
        for (int64_t first = 0; first < count; first += run.count) {
            const int owner = owner_of(first);
            for (run.count = 1; first + run.count < count && owner_of(first + run.count) == owner;) run.count++;
            add(run, {owner / tp_ranks / shards, owner / tp_ranks % shards, owner % tp_ranks});
            run.offset += run.count * run.rows * run.columns;  // a run that TP cuts is one matrix, and ends here
        }
        done += static_cast<double>(count) * work_of(run);
    }
}

void MuonRound::add(const MatrixRun& run, Owner owner) {
    const auto part_size = [&](int tp_rank) { return run.count * run.height * run.widths[tp_rank].count; };
    const Extent shard = run.state->buffer->shard();
    const Extent part{run.offset, part_size(tp_ != nullptr ? tp_->index() : 0)}, mine = part.within(shard);
    if (mine.count > 0) segments_.push_back({run.state, run.param, std::max(run.rows, run.columns), mine, elements()});
    for (int later = owner.replica + 1; later <= by_replica_.size(); later++) by_replica_.bounds[later] += mine.count;

    if (owner.replica != groups_.replicas.index()) return;
    if (mine.count > 0) among_shards_.send(owner.shard, {among_shards_.rows_sent(), mine.count});
    if (owner.shard != groups_.shards.index()) return;
    for (int member = 0; member < groups_.shards.size(); member++) {
        const int64_t count = part.within({member * shard.count, shard.count}).count;
        if (count > 0) among_shards_.receive(member, count);
    }

    if (tp_ != nullptr) {
        if (part.count > 0) among_tp_.send(owner.tp_rank, {among_tp_.rows_sent(), part.count});
        if (owner.tp_rank != tp_->index()) return;
        for (int member = 0; member < tp_->size(); member++) {
            if (part_size(member) > 0) among_tp_.receive(member, part_size(member));
        }
        owned_.push_back(run);
    }
    add_to_stacks(run);
}

void MuonRound::add_to_stacks(const MatrixRun& run) {
    const int64_t size = run.rows * run.columns, most = size >= least_unbatched ? 1 : largest_stack / size;
    for (int64_t i = 0; i < run.count; i++) {
        const Stack last = stacks_.empty() ? Stack{} : stacks_.back();
        if (last.rows != run.rows || last.columns != run.columns || last.count == most)
            stacks_.push_back({last.first + last.count * last.rows * last.columns, 0, run.rows, run.columns});
        stacks_.back().count++;
    }
}

void MuonRound::for_each_part(const Tensor& parts, const Tensor& wholes,
                              const std::function<void(const Tensor&, const Tensor&)>& visit) const {
    int64_t first = 0;
    for (const MatrixRun& run : owned_) {
        const int64_t size = run.rows * run.columns;
        const Tensor whole = wholes.slice_rows(first, size).reshape(run.height, run.widths.total());
        for (int member = 0; member < run.widths.size(); member++) {
            const Extent columns = run.widths[member], part = columns.times(run.height);
            if (part.count == 0) continue;
            visit(parts.slice_rows(first + part.first, part.count).reshape(run.height, columns.count),
                  whole.slice_columns(columns.first, columns.count));
        }
        first += size;
    }
}

Tensor MuonRound::gather(const Tensor& sharded) const {
    const Extent of_replica = by_replica_[groups_.replicas.index()];
    Tensor parts = sharded.slice_rows(of_replica.first, of_replica.count);
    among_shards_.start_forward(parts).wait();
    if (tp_ == nullptr) return parts;

    among_tp_.start_forward(parts).wait();
    Device& device = tp_->device();
    Tensor wholes = device.workspace(parts.dtype(), parts.rows());
    for_each_part(parts, wholes, [&](const Tensor& part, const Tensor& place) { device.run(Copy{place, part}); });
    return wholes;
}

void MuonRound::scatter(const Tensor& sharded, Tensor owned) const {
    if (tp_ != nullptr) {
        Device& device = tp_->device();
        const Tensor parts = device.workspace(owned.dtype(), owned.rows());
        for_each_part(parts, owned, [&](const Tensor& part, const Tensor& place) { device.run(Copy{part, place}); });
        owned = parts;
        among_tp_.start_backward(owned).wait();
    }
    among_shards_.start_backward(owned).wait();
    const auto of_replica = [&](int replica) {
        return sharded.slice_rows(by_replica_[replica].first, by_replica_[replica].count);
    };
    groups_.replicas
        .exchange(
            {"all_to_all", reads(owned), writes(sharded), 0}, [&](int) { return owned; }, of_replica)
        .wait();
}

}  // namespace titanite
