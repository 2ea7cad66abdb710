// When a run saves, and how a checkpoint comes to be whole.
//
//     every rank    copies its shards to the host; training goes on
//     its thread    writes them to a hidden folder, syncs the file, and posts its checksum to rank 0's thread
//     rank 0's      adds the model's other files and the manifest, renames the folder, and only then deletes old ones
#pragma once

#include <future>

#include "commands/setup/data_feed.h"
#include "commands/train/run_folder.h"
#include "commands/train/seen_samples.h"
#include "core/stopwatch.h"
#include "model/io/save.h"
#include "model/io/shards.h"
#include "parallel/optim/optimizer.h"

namespace titanite {

// Every rank makes one, and calls the same functions.
class Checkpoints {
public:
    struct State {
        Model& model;
        const Optimizer& optimizer;
        Loader& loader;
        const SeenSamples& seen;
    };

    // Brings `state` to where the resumed checkpoint is, if there is one. `run` is from describe_run.
    Checkpoints(const RunSettings& settings, const World& world, const HostShare& host, const RunFolder& folder,
                State state, const Manifest& run, const ModelFiles& files, const std::optional<Manifest>& resumed);
    ~Checkpoints();

    // The state is now that after this step, which is the one that the calls below save.
    void note_step(int64_t step);
    void note_eval_loss(double loss, uint32_t held_out);  // with EvaluationResult's checksum
    int64_t step() const { return step_; }
    double unsaved_seconds() const { return since_whole_.seconds(); }

    // Starts a save if one is due. Returns true if the run was asked to stop; its checkpoint is then whole.
    bool after_step();

    // Saves the run's last step, unless the run has had no use for checkpoints. Failing to is only a warning.
    void finish();

    // Saves the step of a run that has failed, and deletes no other checkpoint, for the weights may have diverged.
    void rescue() { save_now(Reason::rescue); }

private:
    enum class Wish { go_on, save, save_again, stop };
    enum class Reason { scheduled, unscheduled, rescue };
    using EvalLosses = std::map<int64_t, double>;  // by step

    Wish agree() const;
    bool is_best_so_far() const;
    void start(Reason reason);
    void join();                   // this rank's thread
    void save_now(Reason reason);  // and waits until it is whole, or throws a SharedError
    bool snapshot_fits(int64_t bytes) const;

    // On the thread.
    void commit(Manifest manifest, const ModelFiles& files, const std::string& own_receipt);
    std::string await_receipt(int rank) const;
    void delete_old(int64_t step, Reason reason, const EvalLosses& losses);

    const RunSettings& settings_;
    const World& world_;
    const HostShare& host_;
    const RunFolder& folder_;
    State state_;
    const Manifest& run_;
    const ModelFiles& files_;
    int64_t step_ = 0;
    DataPosition position_;
    std::optional<double> eval_loss_;
    std::optional<uint32_t> held_out_;
    EvalLosses eval_losses_;  // of the steps that were saved; on rank 0
    int64_t saved_step_ = 0;  // the latest whose save was started
    std::string failure_;     // of the latest save that has ended; on rank 0
    Stopwatch since_save_;
    Stopwatch since_whole_;
    double stall_seconds_ = 0;
    std::deque<int64_t> unscheduled_;  // the steps saved by the clock or on a signal
    std::atomic<int> awaited_rank_ = 0;
    std::stop_source stop_;
    std::future<double> saving_;  // gives its seconds
};

}  // namespace titanite
