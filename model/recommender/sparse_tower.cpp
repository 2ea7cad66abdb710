#include "model/recommender/sparse_tower.h"

#include <cmath>

#include "kernels/bags.h"
#include "kernels/elementwise.h"
#include "model/recommender/inputs.h"

namespace titanite {
namespace {

TableGroup::Share share_of_group(const ShardingPlan& plan, const std::vector<int>& tables, int member) {
    TableGroup::Share share{.columns = plan.columns(plan.sharding(tables[0]), member)};
    int64_t rows = 0;
    for (const int table : tables) {
        if (!plan.has(table, member)) continue;
        share.tables.push_back(table);
        share.first_rows.push_back(std::exchange(rows, rows + plan.rows(table, member).count));
    }
    return share;
}

// A group's pooled vectors for the samples that this rank serves, or their gradients: a part for each share that they
// come from. All the parts lie in `memory`.
struct PooledParts {
    PooledParts(const Pass& pass, const TableGroup& group, const Split& served) {
        const int64_t samples = served.mine().count;
        int64_t size = 0;
        for (const TableGroup::Share& share : group.shares) size += samples * share.pooled_width();
        memory = pass.empty(size, 1);
        for (int64_t first = 0; const TableGroup::Share& share : group.shares) {
            const int64_t width = share.pooled_width();
            const int64_t start = std::exchange(first, first + samples * width);
            of_member.push_back(memory.slice_rows(start, samples * width).reshape(samples, width));
        }
    }

    Tensor memory;
    std::vector<Tensor> of_member;
};

bool goes_all_to_all(const TableGroup& group) {
    return group.shares.size() > 1 && (group.sharding == Sharding::table || group.sharding == Sharding::column);
}

}  // namespace

// Every rank declares every table, if need be with no rows, so that all number the model's buffers alike.
SparseTower::SparseTower(Parameters& parameters, Tower tower, const RecommenderConfig& config, const ShardingPlan& plan)
    : Block("sparse_arch", {}), config_(config), tower_(parameters.mesh().table()) {
    using enum SparseKind::Holding;
    const int me = tower_.index();
    for (const auto& [sharding, holding] : {std::pair{Sharding::table, own_rows},
                                            {Sharding::row, own_rows},
                                            {Sharding::column, some_columns},
                                            {Sharding::replicate, copy}}) {
        std::vector<int> tables;
        for (int table = 0; table < std::ssize(config.tables); table++) {
            if (plan.sharding(table) == sharding) tables.push_back(table);
        }
        if (tables.empty()) continue;
        TableGroup& group = groups_.emplace_back(TableGroup{sharding});
        for (int member = 0; member < tower_.size(); member++)
            group.shares.push_back(share_of_group(plan, tables, member));
        group.stack = &parameters.add_sparse(name(), tower, {holding, config.row_wise_adagrad});
        for (const int table : tables) {
            const TableConfig& facts = config.tables[table];
            const TensorSlice whole(facts.tensor_name(), {facts.rows, config.width});
            use(group.stack->add({whole.only_rows(plan.rows(table, me)).only_columns(group.shares[me].columns)},
                                 {.bound = static_cast<float>(1 / std::sqrt(facts.rows))}));
        }
    }
}

// Neighbouring tables are neighbours in both, and go together if the share has all their columns.
template <class Visit>
void SparseTower::match_columns(const TableGroup::Share& share, const Tensor& part, const Tensor& joined,
                                const Visit& visit) const {
    const int64_t width = share.columns.count;
    for (int64_t first = 0, end = 1; first < share.bags_in_sample() && width > 0; first = end++) {
        while (end < share.bags_in_sample() && width == config_.width && share.tables[end] == share.tables[end - 1] + 1)
            end++;
        visit(part.slice_columns(first * width, (end - first) * width),
              joined.slice_columns(share.tables[first] * config_.width + share.columns.first, (end - first) * width));
    }
}

Tensor SparseTower::forward(const Pass& pass, std::any& /*saved*/, const Inputs& /*inputs*/) const {
    const RecommenderInputs& batch = inputs_of(pass.batch);
    const Split& served = batch.served;
    struct Result {
        std::span<const TableGroup::Share> shares;
        std::vector<Tensor> parts;  // one for each of those
        Pending arriving;
    };
    std::vector<Result> results;  // one group's travel while the next is pooled

    for (size_t index = 0; index < groups_.size(); index++) {
        const TableGroup& group = groups_[index];
        const TableGroup::Share& mine = group.shares[tower_.index()];
        const MicroBatchBags& bags = batch.groups[index];
        const Tensor pooled = group.sharding == Sharding::replicate
                                  ? pass.empty(served.mine().count, mine.pooled_width())
                                  : served.empty(pass.dtype, mine.pooled_width());
        pass.run(PoolRows{pooled.reshape(bags.offsets.size() - 1, mine.columns.count), group.stack->stacked_rows(),
                          bags.rows, bags.offsets, bags.lookups});
        if (goes_all_to_all(group)) {
            const PooledParts parts(pass, group, served);
            results.push_back({group.shares, parts.of_member,
                               tower_.exchange(
                                   {"all_to_all", reads(pooled), writes(parts.memory), 0},
                                   [&](int member) { return served.rows_of(pooled, member); },
                                   [&](int member) { return parts.of_member[member]; })});
        } else {
            Arriving sum = group.sharding == Sharding::row ? served.reduce_scatter(pooled) : Arriving{pooled};
            results.push_back({{&mine, 1}, {sum.tensor}, std::move(sum.pending)});
        }
    }

    if (results.size() == 1 && results[0].parts.size() == 1) {  // it has all the tables, in order
        results[0].arriving.wait();
        return results[0].parts[0];
    }
    Tensor joined = pass.empty(served.mine().count, config_.pooled_width());
    for (auto& [shares, parts, arriving] : results) {
        arriving.wait();
        for (size_t i = 0; i < shares.size(); i++)
            match_columns(shares[i], parts[i], joined, [&](const Tensor& x, const Tensor& y) { pass.run(Copy{y, x}); });
    }
    return joined;
}

Block::Inputs SparseTower::backward(const Pass& pass, const std::any& /*saved*/, Tensor dy) const {
    const RecommenderInputs& batch = inputs_of(pass.batch);
    const Split& served = batch.served;
    const auto cut_out = [&](const TableGroup::Share& share, const Tensor& part) {
        match_columns(share, part, dy, [&](const Tensor& dx, const Tensor& from) { pass.run(Copy{dx, from}); });
    };
    std::vector<Pending> travelling;
    for (size_t index = 0; index < groups_.size(); index++) {
        const TableGroup& group = groups_[index];
        const TableGroup::Share& mine = group.shares[tower_.index()];
        const int64_t samples = group.sharding == Sharding::replicate ? dy.rows() : served.cuts.total();
        const Tensor dpooled = batch.groups[index].dy.reshape(samples, mine.pooled_width());
        if (goes_all_to_all(group)) {
            const PooledParts parts(pass, group, served);
            for (int member = 0; member < tower_.size(); member++)
                cut_out(group.shares[member], parts.of_member[member]);
            travelling.push_back(tower_.exchange(
                {"all_to_all", reads(parts.memory), writes(dpooled), 0},
                [&](int member) { return parts.of_member[member]; },
                [&](int member) { return served.rows_of(dpooled, member); }));
        } else if (group.sharding == Sharding::row && tower_.size() > 1) {
            const Tensor part = pass.empty(dy.rows(), mine.pooled_width());
            cut_out(mine, part);
            pass.run(Copy{dpooled, served.all_gather(part).wait()});
        } else {
            cut_out(mine, dpooled);
        }
    }
    for (Pending& pending : travelling) pending.wait();
    return {};
}

Block::Crossing SparseTower::crossing(const MicroBatch& batch) const {
    const RecommenderInputs& inputs = inputs_of(batch);
    return {inputs.labels.rows(), config_.pooled_width(), &inputs.route};
}

}  // namespace titanite
