// Finds the layouts that a plan expects to be fastest, among those that fit.
#pragma once

#include "commands/plan/planner.h"

namespace titanite {

struct Candidate {
    Options options;
    std::string flags;  // those of the layout
    bool fits = false;
    double seconds = 0;
    int64_t peak_bytes = 0;
    double mfu = 0;
};

// At most `count`, the fastest first. If none fits, only the one that came nearest. The layout flags that are not at
// their defaults stay as they are.
std::vector<Candidate> search_layouts(const Options& options, const Workload& workload, const Cluster& cluster,
                                      int threads, int count);

// For a run that does not fit, a sentence that names a layout that does: on this cluster if there is one, and else on a
// larger. Empty if none is found.
std::string what_would_fit(Options options, const Workload& workload, Cluster cluster, int threads);

}  // namespace titanite
