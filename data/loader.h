// Turns the data set into batches, ahead of the step that needs them, as PyTorch's DataLoader does.
//
// Each batch takes two rounds, both on background threads. First the ranks share out the samples and measure them.
// They exchange the shapes, so all make the same plan. Then each rank loads what it needs of the samples that the plan
// gives it. Only the calling thread communicates.
#pragma once

#include <deque>
#include <functional>
#include <future>
#include <set>

#include "core/error.h"
#include "data/sample_order.h"
#include "data/sample_reader.h"

namespace titanite {

struct LoaderOptions {
    int64_t batch_size = 1;
    int64_t micro_tokens = 1;
    std::optional<int64_t> batches;  // the run ends after this many,
    std::optional<int64_t> epochs;   // or after this many passes, of which the last batch may be short
    std::optional<uint64_t> shuffle_seed;
    bool skip_bad_samples = false;  // the samples after a bad one then move up, as if it were not in the file
    bool need_labels = false;       // leave out a batch that has none

    int data_ranks = 1;        // micro-batches side by side
    int64_t least_rounds = 1;  // and one after another

    // The ranks that open the data share out the measuring. `reader` is this one's place among them, if it has one.
    int reader = 0;
    int readers = 1;

    // What this rank needs for one micro-batch, by the samples' places in the plan.
    std::function<std::vector<std::pair<int, SampleParts>>(const BatchPlan&, int micro_batch)> needs;
    std::function<std::vector<std::string>(std::string_view)> all_gather;
};

// A sample stopped the run. Every rank throws this at the same step.
class BadSampleError : public InputError {
    using InputError::InputError;
};

void stop_unless_skippable(const SampleReport& report, const Place& place, bool skip_bad_samples);

struct Batch {
    BatchPlan plan;
    std::vector<PackedSamples> packs;  // this rank's
};

// What the loader has met so far, the same on every rank. Each sample counts once, in however many epochs.
struct DataTally {
    struct Skipped {
        int64_t index;
        Place place;
        std::string problem;
    };
    std::vector<Skipped> skipped;
    int64_t cut = 0;
    int64_t unlabelled = 0;
    int64_t unlabelled_batches = 0;
};

// All that a loader needs in order to go on where another was.
struct DataPosition {
    int64_t place = 0;  // in the run's order, of the first sample after the last batch
    DataTally tally;
};

class Loader {
public:
    Loader(const SampleReader& reader, LoaderOptions options);

    // Reads the first samples, as many as takes a moment, so that most bad data stops a run before it starts.
    void check_opening_samples();

    // Nothing at the end. Every rank must call it.
    std::optional<Batch> next();

    bool is_at_end() const { return batches_done_ == options_.batches || queue_.empty(); }  // after a call of next()

    // After the end, for another pass. What has been counted or warned of is not again.
    void rewind() { batches_done_ = place_ = next_place_ = 0; }

    DataPosition position() const { return {place_, tally_}; }
    // Before the first call of next(). The skipped samples' places are filled in here.
    void resume(int64_t batches_done, const DataPosition& position);

    const LoaderOptions& options() const { return options_; }
    const DataTally& tally() const { return tally_; }
    int64_t bytes_read() const { return bytes_read_; }

private:
    struct Work {
        std::vector<SampleReport> reports;
        int64_t bytes_read = 0;
        Batch batch;
    };

    void start_measuring();
    void fill_queue();
    void start_loading();
    Work load(const std::vector<SampleReport>& samples) const;
    std::vector<SampleReport> exchange(const Work& work);
    void take_note(const SampleReport& report);
    void reject(const SampleReport& report);
    void check_some_are_useful() const;

    const SampleReader& reader_;
    LoaderOptions options_;
    SampleOrder order_;
    int64_t place_ = 0;
    int64_t next_place_ = 0;  // the first that has not been handed out for measuring
    int64_t batches_done_ = 0;
    int64_t bytes_read_ = 0;
    std::deque<SampleReport> queue_;  // measured, and not yet trained on
    DataTally tally_;
    fs::path unlabelled_file_;  // of the first such sample
    std::vector<bool> noted_;
    std::set<int64_t> bad_;
    std::set<std::string> warned_;
    std::future<Work> measuring_;
    std::future<Work> loading_;
};

}  // namespace titanite
