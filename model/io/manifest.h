// What a training checkpoint says of itself. docs/checkpoints.md describes the format, which every later version must
// be able to read.
#pragma once

#include "data/loader.h"
#include "model/io/hf_weights.h"

namespace titanite {

// A file of the checkpoint is gone, or is not what was saved. One that merely cannot be read is a plain InputError.
class DamageError : public InputError {
    using InputError::InputError;
};

struct FileRecord {
    std::string name;  // from the checkpoint's folder
    int64_t bytes = 0;
    std::string crc32;

    static FileRecord of(const fs::path& folder, const fs::path& name);
    void expect_in(const fs::path& folder) const;  // that it is there
    void verify(const fs::path& folder) const;     // and is as it was saved
};

struct Manifest {
    // A setting that is unset or off has no line, so a later version can add its own.
    using Lines = std::map<std::string, std::string>;

    // It checks the manifest's own checksum, but not the other files'.
    static Manifest read(const fs::path& folder);
    void write(const fs::path& into) const;

    std::vector<FileRecord> all_files() const;

    fs::path folder;  // where it was read
    int64_t step = 0;
    DataPosition data;
    std::string seen_samples;  // a checksum of those trained on; empty if `fixed` has one of all the data
    Lines fixed;               // what a resume must not change
    Lines free;                // the schedule and what else it may

    // The run's --model, where the tensors that are not trained are, and how it stores its weights.
    std::string model_folder;
    ExpertLayout expert_layout = ExpertLayout::fused;
    TensorTypes types;
    std::optional<bool> needs_fp32;  // see save.h; a run finds that out only at its last step

    std::vector<FileRecord> shards;
    std::vector<FileRecord> model_files;
};

}  // namespace titanite
