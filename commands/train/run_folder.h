// A run's --out: who may write there, and which of its checkpoints to go on from.
#pragma once

#include <functional>

#include "commands/flags/options.h"
#include "model/io/manifest.h"
#include "parallel/comm/world.h"

namespace titanite {

inline const std::string metrics_file = "metrics.jsonl";

// For any command's --out. Returns `folder`.
fs::path create_out_folder(const fs::path& folder);

// OUT/checkpoints/step-N
fs::path checkpoint_path(const fs::path& out, int64_t step);
std::vector<int64_t> checkpoint_steps(const fs::path& out);  // the newest first

// Calls `run`. If that fails, its error also says what there is to go on from.
void run_in_folder(const fs::path& out, const std::function<void()>& run);

// Every rank makes one, and calls the same functions.
class RunFolder {
public:
    // An InputError if the folder cannot be used. Nothing in it changes yet.
    RunFolder(const Options& options, const World& world);
    RunFolder(const RunFolder&) = delete;
    ~RunFolder();

    // With --resume, the newest checkpoint that is whole. This reads all of it.
    std::optional<Manifest> find_checkpoint();

    // Once the run is sure to start: makes the folder, and clears what an earlier run left half done.
    void open();
    bool is_shared() const { return is_shared_; }  // by all ranks, as checkpoints need
    void mark_finished() const;

private:
    void lock();
    bool check_all_ranks_see_it() const;

    const Options& options_;
    const World& world_;
    fs::path out_;
    int lock_ = -1;  // a file descriptor
    bool is_shared_ = false;
    std::vector<int64_t> damaged_;
    bool starts_over_ = false;  // since all its checkpoints are damaged
};

}  // namespace titanite
