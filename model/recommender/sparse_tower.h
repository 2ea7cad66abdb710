// The tables, as one block. Its output is (samples that this rank serves, F D): each one's pooled vectors.
//
// A member pools its part of a group's tables for the samples of all members. The results go to the members that serve
// those samples, and the gradients come back:
//
//     sharding     forward                                          backward
//     table        all-to-all                                       all-to-all
//     column       all-to-all, and the columns are joined           all-to-all
//     row          reduce-scatter, since each has part of a sum     all-gather
//     replicate    nothing: each pools its own samples              nothing; the optimizer all-reduces
//
// The backward only collects each bag's gradient. parallel/optim/sparse_update.h adds them up by row, once a step.
#pragma once

#include "model/recommender/table_group.h"
#include "parallel/block.h"

namespace titanite {

class SparseTower final : public Block {
public:
    SparseTower(Parameters& parameters, Tower tower, const RecommenderConfig& config, const ShardingPlan& plan);

    const std::vector<TableGroup>& groups() const { return groups_; }

    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const override;
    Crossing crossing(const MicroBatch& batch) const override;

private:
    // Calls visit(some columns of `part`, the same of `joined`), for a part that has a share's pooled vectors.
    template <class Visit>
    void match_columns(const TableGroup::Share& share, const Tensor& part, const Tensor& joined,
                       const Visit& visit) const;

    const RecommenderConfig& config_;
    Group& tower_;
    std::vector<TableGroup> groups_;
};

}  // namespace titanite
