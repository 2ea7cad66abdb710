// Takes a batch's ids from the ranks that have read them to the ranks that have their rows: an all-to-all in the sparse
// tower.
//
// Each member serves some of the dense tower's ranks, and reads their samples. It sorts their bags by where they go,
// and turns each id into a row of that member's stack. How many go where depends on the data, so the members first
// all-gather their counts. What a member receives for a group is then one list of bags for the whole step, in order
// of micro-batch, serving member, sample and table.
#pragma once

#include <span>

#include "data/packing.h"
#include "model/recommender/table_group.h"

namespace titanite {

// What this rank looks up in one group's stack.
struct GroupBags {
    Tensor rows;  // see kernels/bags.h, as for the next
    Tensor offsets;
    Cuts bags;     // by micro-batch
    Cuts lookups;  // likewise
};

struct ArrivingBags {
    std::vector<GroupBags> groups;
    Pending pending;
};

// For one micro-batch, by the member that serves them.
struct Served {
    Cuts samples;
    std::vector<int64_t> ids;
};

// Every member must call this. On the null device there need be no `micro_batches`, and the counts are what the
// tables' mean bags would make them; with `travels` false, it then only makes room for what has arrived already.
ArrivingBags start_id_exchange(Group& tower, const RecommenderConfig& config, const ShardingPlan& plan,
                               const std::vector<TableGroup>& groups, const std::vector<Served>& served,
                               std::span<const PackedSamples> micro_batches, bool travels = true);

}  // namespace titanite
