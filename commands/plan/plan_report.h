// What `plan` prints. docs/planning.md explains each figure.
#pragma once

#include "commands/plan/layout_search.h"

namespace titanite {

std::string format_seconds(double seconds);  // "12.3 ms"

struct PlanReport {
    std::string text() const;
    std::string json() const;
    std::string brief() const;  // for setting another layout beside the one that was asked for

    const PlanSettings& settings;
    const Workload& workload;
    const Cluster& cluster;
    const Planner& planner;
    const DryRuns& runs;
    const std::optional<DryRuns>& skewed;   // if the experts are shared out
    const std::vector<Candidate>& layouts;  // from --auto
};

}  // namespace titanite
