// When a run saves, and how a checkpoint comes to be whole.
//
//     every rank    copies its shards to the host; training goes on
//     its thread    writes them to a hidden folder, syncs the file, and posts its checksum to rank 0's thread
//     rank 0's      adds the model's other files and the manifest, renames the folder, and only then deletes old ones
#pragma once

#include <future>

#include "commands/setup/data_feed.h"
#include "commands/train/run_folder.h"
#include "core/stopwatch.h"
#include "model/io/save.h"
#include "model/io/shards.h"

namespace titanite {

// Every rank makes one, and calls the same functions.
class Checkpoints {
public:
    struct State {
        Model& model;
        const Optimizer& optimizer;
        Loader& loader;
    };

    // Brings `state` to where the resumed checkpoint is, if there is one. `run` is from describe_run.
    Checkpoints(const Options& options, const World& world, const HostShare& host, const RunFolder& folder, State state,
                const Manifest& run, const ModelFiles& files, const std::optional<Manifest>& resumed);
    ~Checkpoints();

    // Starts a save if one is due. Returns true if the run was asked to stop; its checkpoint is then whole.
    bool after_step(int64_t step);

    // Saves `step`, and waits until it is whole. False if this run cannot have checkpoints.
    bool save_now(int64_t step);

    // Likewise for the run's last step, unless it has had no use for checkpoints.
    void finish(int64_t step);

private:
    enum class Wish { go_on, save, stop };
    Wish agree() const;
    void start(int64_t step, bool scheduled);
    void join();  // this rank's thread
    bool snapshot_fits(int64_t bytes) const;

    // On the thread.
    void commit(Manifest manifest, const std::string& own_receipt, bool scheduled);
    std::string await_receipt(int rank) const;
    void delete_old(int64_t step, bool scheduled);

    const Options& options_;
    const World& world_;
    const HostShare& host_;
    const RunFolder& folder_;
    State state_;
    const Manifest& run_;
    const ModelFiles& files_;
    int64_t saved_step_ = 0;
    Stopwatch since_save_;
    double stall_seconds_ = 0;
    std::deque<int64_t> unscheduled_;  // the steps saved by the clock or on a signal
    std::atomic<int> awaited_rank_ = 0;
    std::stop_source stop_;
    std::future<double> saving_;  // gives its seconds
};

}  // namespace titanite
