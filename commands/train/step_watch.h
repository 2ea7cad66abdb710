// --graph, --log-collectives and --profile in a real run.
#pragma once

#include "commands/setup/machine.h"
#include "commands/train/profile.h"
#include "parallel/trace/graph_files.h"

namespace titanite {

// Those of --graph-ranks, or else all, in ascending order.
std::vector<int> watched_ranks(const WatchSettings& settings, int ranks);

// Every rank must make one, and make the same calls.
class StepWatch {
public:
    StepWatch(const WatchSettings& settings, Machine& machine, World& world);

    // `step` is the first that this run takes, and `last` its last.
    void start_run(int64_t step, int64_t last);

    void before_step(int64_t step);
    void after_step(int64_t step);  // rank 0 writes the files
    void finish_run(DType dtype) const;

private:
    struct Recording {
        explicit Recording(Mesh& mesh)
            : recorder(mesh), timer(mesh.device()), recording(mesh.device(), recorder), timing(mesh.device(), timer) {}

        Recorder recorder;
        Timer timer;
        Watching recording;
        Watching timing;  // the later of the two, so that the recorder's work is not timed
    };

    const WatchSettings& settings_;
    Machine& machine_;
    World& world_;
    std::vector<int> ranks_;
    bool is_watched_;
    int64_t graph_step_ = 0;
    CallLog log_;
    std::optional<Watching> logging_;
    std::optional<Recording> recording_;
    std::optional<GraphFiles> files_;
    std::optional<Profile> profile_;
};

}  // namespace titanite
