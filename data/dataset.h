// The samples of a run, by number: the entries of the user's files, or what --seq-len cuts from them.
#pragma once

#include <memory>

#include "data/files/data_files.h"
#include "data/held_out.h"
#include "data/sample_order.h"
#include "data/token_stream.h"

namespace titanite {

// Threads can share one.
class Dataset {
public:
    Dataset(const std::vector<fs::path>& files_and_folders, const RecordRules& rules,
            const std::optional<Joining>& joining = {});

    // For a rank that opens no file, and knows only how many samples the others have found.
    explicit Dataset(int64_t size) : size_(size) {}

    // The same without that share of its samples, and then those.
    Dataset holding_out(double share) const;
    Dataset held_out() const;

    // For --data-weights: each part ends before one of these samples, counted with none held out.
    int64_t samples_before(size_t file) const;
    void mix(std::span<const int64_t> ends, std::span<const double> weights);
    SampleOrder order(std::optional<uint64_t> shuffle_seed) const;

    void check_columns() const { files_->check_columns(); }
    bool is_open() const { return files_ != nullptr; }
    int64_t size() const { return size_; }
    int64_t bytes_indexed() const { return is_open() ? files_->bytes_indexed() : 0; }
    std::vector<fs::path> paths() const { return files_->paths(); }  // with each folder replaced by its files
    std::vector<fs::path> shard_paths() const { return files_->shard_paths(); }
    Place place(int64_t index) const;
    uint64_t checksum(int64_t index) const;  // of the records that it is made of, which leaves out token shards

    // A bad record is an InputError that gives the cause, but not the place.
    Record read(int64_t index) const;

    // Known only where the records were joined.
    std::optional<int64_t> first_bad_sample() const { return stream_ ? stream_->first_bad_sample() : std::nullopt; }

private:
    int64_t among_all(int64_t index) const;

    std::optional<HeldOut> split_;
    bool is_held_out_ = false;
    std::shared_ptr<const DataFiles> files_;
    std::shared_ptr<const TokenStream> stream_;
    int64_t size_ = 0;
    std::vector<DataPart> parts_;  // none without weights
};

}  // namespace titanite
