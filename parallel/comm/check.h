// A group's collectives, tried on values whose results are known.
#pragma once

#include <string>

#include "parallel/comm/group.h"

namespace titanite {

struct CollectiveVerdict {
    std::string name;
    int64_t cases = 0;
    std::string problem;  // the first that this rank saw; empty if there was none
};

inline std::vector<std::string> collective_names() {
    return {"all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send_recv"};
}

// Adds to a verdict for each of those names. Every member must call this. Messages go only to the `peers`, which are
// ascending members. `quick` leaves out the large sizes.
void check_collectives(std::vector<CollectiveVerdict>& verdicts, Group& group, const std::vector<int>& peers,
                       bool quick);

}  // namespace titanite
