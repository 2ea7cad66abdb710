// The tables that have one sharding. A rank stacks its parts of them into one matrix, so that one kernel serves all.
#pragma once

#include "model/recommender/sharding.h"
#include "parallel/param.h"

namespace titanite {

struct TableGroup {
    // What one member of the tower has of them.
    struct Share {
        std::vector<int> tables;          // ascending. If they are split by rows, it may have none of some
        std::vector<int64_t> first_rows;  // of each of those, in its stack
        Extent columns;

        int64_t bags_in_sample() const { return std::ssize(tables); }
        int64_t pooled_width() const { return bags_in_sample() * columns.count; }
    };

    // Whether a member looks up the samples that `source` serves. Copies are there to spare that traffic.
    bool pools_for(int member, int source) const { return sharding != Sharding::replicate || member == source; }

    Sharding sharding;
    std::vector<Share> shares;
    ParamBuffer* stack = nullptr;  // this rank's
};

}  // namespace titanite
