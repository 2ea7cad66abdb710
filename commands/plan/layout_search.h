// Finds the layouts that a plan expects to be fastest, among those that fit.
#pragma once

#include "commands/plan/planner.h"
#include "commands/setup/machine.h"

namespace titanite {

struct Candidate {
    LayoutSettings settings;
    std::string flags;  // those of the layout
    bool fits = false;
    double seconds = 0;
    int64_t peak_bytes = 0;
    double mfu = 0;
    int64_t host_bytes = 0;
    bool changes_results = false;  // its flags go beyond the layout's

    std::string memory() const;  // in words
};

// At most `count`, the fastest first. If none fits, only the one that came nearest. The layout flags that are not at
// their defaults stay as they are.
std::vector<Candidate> search_layouts(const LayoutSettings& settings, const Workload& workload, const Cluster& cluster,
                                      int threads, int count);

// What fits if the run may give up some of its result, the least first: NF4 for its frozen weights, or LoRA in place of
// full training. None if the `best` of its own layouts leaves no reason to.
std::vector<Candidate> search_savings(const Candidate& best, const Workload& workload, const Cluster& cluster);

// For a run that does not fit, sentences that name flags that do: a layout on this cluster if there is one, and else on
// a larger; then any savings. Empty if none is found.
std::string what_would_fit(const LayoutSettings& given, const Workload& workload, Cluster cluster, int threads);
std::string what_would_fit(Settings run, DType dtype, const Machine& machine);

}  // namespace titanite
