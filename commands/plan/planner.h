// Runs a step of `train` on the null device, for ranks that do not exist.
//
// The model comes from the same ModelSpec as train's, the layout from the same flags, and the micro-batches from the
// same memory check. So a plan makes the calls that train would.
#pragma once

#include "commands/flags/settings.h"
#include "model/memory.h"
#include "parallel/trace/playback.h"

namespace titanite {

// A model, and one step's samples.
struct Workload {
    // From --data, or else as the flags describe a sample.
    explicit Workload(const Settings& settings);

    ModelSettings model;
    BatchSettings batch;
    ModelSpec spec;
    std::vector<SampleShape> samples;
    std::vector<std::vector<int32_t>> target_rows;  // of each sample; none without data
};

struct Cluster {
    Hardware hardware;
    Transport transport = Transport::mpi;
    int ranks = 1;
    int ranks_per_host = 1;
    bool has_memory_for_nccl = false;  // the hardware's includes it, and a layout's groups must be paid from that

    std::vector<std::string> hosts() const;  // of all ranks
};

// Some ranks' dry runs, played against each other. The lists have an entry for each of those ranks.
struct DryRuns {
    std::vector<Trace> traces;
    std::vector<Footprint> footprints;
    std::vector<PlayedRank> played;
    std::vector<int> entry_of;  // for every rank of the job: its own, or that of one with the same role
    int64_t parameters = 0;

    bool is_complete() const { return traces.size() == entry_of.size(); }
    double seconds() const;
    int64_t peak_bytes() const;
    int64_t host_bytes() const;  // the most that a rank offloads
    double mfu(const Hardware& hardware) const;
};

class Planner {
public:
    // The workload and cluster must outlive it. It works on so many threads.
    Planner(const LayoutSettings& settings, const Workload& workload, const Cluster& cluster, int threads);

    const Layout& layout() const { return layout_; }
    int64_t memory_bytes() const { return memory_bytes_; }  // for a rank's tensors
    int64_t nccl_bytes() const { return nccl_bytes_; }
    const BatchPlan& batch() const { return batch_; }
    int64_t micro_tokens() const { return std::clamp<int64_t>(check_.limit.tokens, 1, rules_.micro_tokens); }

    // Ascending. The decoder's are the first of each stage, and so one whole pipeline.
    const std::vector<int>& one_of_each_role() const { return stand_ins_; }

    // Makes train's check on these ranks, and chooses the recomputation and the micro-batches as that allows. Until
    // then memory has no limit.
    void check_memory(const std::vector<int>& ranks);

    // Why train would refuse; empty if it would not.
    std::string problem(const DryRuns& runs) const;

    // `ranks` are ascending, and include one of each role. With a `skew` of 1 the experts are evenly chosen.
    DryRuns dry_run(const std::vector<int>& ranks, double skew = 1) const;

    // Runs one of those ranks again.
    Graph record(int rank, const DryRuns& runs, bool log_calls) const;

private:
    Imitation imitation(double skew = 1) const { return {cluster_.hardware.backend, cluster_.transport, skew}; }
    std::vector<PackedSamples> micro_batches_of(int rank) const;

    std::optional<Recompute> asked_recompute_;
    const Workload& workload_;
    const Cluster& cluster_;
    int threads_;
    Layout layout_;
    std::vector<int> stand_ins_;
    std::vector<int> stand_in_for_;  // each rank
    int64_t nccl_bytes_ = 0;
    int64_t memory_bytes_ = 0;
    MemoryCheck check_;
    PackingRules rules_;
    BatchPlan batch_;
};

}  // namespace titanite
