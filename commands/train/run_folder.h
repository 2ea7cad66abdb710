// A run's --out: who may write there, and which of its checkpoints to go on from.
#pragma once

#include <functional>

#include "commands/flags/settings.h"
#include "model/io/manifest.h"
#include "parallel/comm/world.h"

namespace titanite {

inline const std::string metrics_file = "metrics.jsonl";
inline const std::string unfinished_file = "unfinished";  // there from a run's start until its model is written

// For any command's --out. Returns `folder`.
fs::path create_out_folder(const fs::path& folder);
fs::path nearest_existing(const fs::path& path);  // it, or a folder above it

// OUT/checkpoints/step-N
fs::path checkpoint_path(const fs::path& out, int64_t step);
std::vector<int64_t> checkpoint_steps(const fs::path& out);  // the newest first; an InputError if they cannot be listed

// What a run reads, which it must not replace, and which of the optional files it writes.
struct RunFiles {
    fs::path model;
    std::vector<fs::path> other_inputs;
    bool writes_adapter = false;
    bool writes_skipped = false;
};

// Every rank makes one, and calls the same functions.
class RunFolder {
public:
    // An InputError if the folder cannot be used. Nothing in it changes yet.
    RunFolder(const RunSettings& settings, RunFiles files, const World& world);
    RunFolder(const RunFolder&) = delete;
    ~RunFolder();

    // With --resume, the newest checkpoint that is whole. This reads all of it.
    std::optional<Manifest> find_checkpoint();

    // Once the run is sure to start: makes the folder, and clears what an earlier run left half done. Later calls do
    // nothing.
    void open();
    bool is_shared() const { return is_shared_; }  // by all ranks, as checkpoints need
    void mark_finished() const;

    // Calls write(OUT/name). What has that name is set aside first, unless it is just as this run last wrote it.
    void replace(const std::string& name, const std::function<void(const fs::path&)>& write) const;

private:
    void lock();
    bool check_all_ranks_see_it() const;

    const RunSettings& settings_;
    RunFiles files_;
    const World& world_;
    fs::path out_;
    int lock_ = -1;  // a file descriptor
    bool is_open_ = false;
    bool is_shared_ = false;
    std::vector<int64_t> damaged_;
    bool resumes_ = false;
};

}  // namespace titanite
