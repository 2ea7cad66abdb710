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

inline std::vector<std::string> collective_names() { return {"all_gather", "reduce_scatter", "all_reduce"}; }

// Every member must call this. `quick` leaves out the large sizes.
std::vector<CollectiveVerdict> check_collectives(Group& group, bool quick);

}  // namespace titanite
