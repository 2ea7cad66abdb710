// Turns the data set into batches, ahead of the step that needs them, as PyTorch's DataLoader does.
//
// Each batch takes two rounds, both on worker threads. First the ranks share out the samples, and tokenize and measure
// them. They exchange what they found, so all make the same plan. Then each rank packs what the plan gives it, and
// decodes those images. Several batches are on their way at once. Only the calling thread communicates.
#pragma once

#include <deque>
#include <functional>
#include <future>
#include <set>

#include "core/error.h"
#include "data/sample_order.h"
#include "data/sample_reader.h"
#include "data/workers.h"

namespace titanite {

struct Batch {
    BatchPlan plan;
    std::vector<PackedSamples> micro_batches;  // this rank's
};

struct LoaderOptions {
    int64_t batch_size = 1;
    std::optional<int64_t> batches;  // the run ends after this many,
    std::optional<int64_t> epochs;   // or after this many passes, of which the last batch may be short
    std::optional<uint64_t> shuffle_seed;
    bool skip_bad_samples = false;  // the samples after a bad one then move up, as if it were not in the file
    bool need_labels = false;       // leave out a batch that has none
    bool warns = true;              // of samples; not if another loader will meet the same ones

    PackingRules packing;

    int threads = 1;
    int64_t ahead = 1;        // batches on their way at once; the same on every rank
    int64_t sent_tokens = 0;  // the most of a batch that this rank sends to the others, to spare them tokenizing it

    // The ranks that open the data share out the measuring. `reader` is this one's place among them, if it has one.
    int reader = 0;
    int readers = 1;

    // What this rank needs for one micro-batch, by the samples' places in the plan.
    std::function<std::vector<std::pair<int, SampleParts>>(const BatchPlan&, int micro_batch)> needs;
    std::function<std::vector<std::string>(std::string_view)> all_gather;

    // If given: by how many bytes a batch, still without its pixels, would overrun this rank's memory. If it does on
    // any rank, it is packed in the next way. After the last, `refuse` is called on every rank, and must throw.
    std::function<int64_t(const Batch&)> excess;
    std::function<void(int64_t step, int64_t excess)> refuse;
};

// A sample stopped the run. Every rank throws this at the same step.
class BadSampleError : public InputError {
    using InputError::InputError;
};

void stop_unless_skippable(const SampleReport& report, const Place& place, bool skip_bad_samples);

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
    ~Loader() { drop_loading(); }

    // Reads the first samples, as many as takes a moment, so that most bad data stops a run before it starts.
    void check_opening_samples();

    // Nothing at the end. Every rank must call it.
    std::optional<Batch> next();

    // The batch that next() will give, which stays here until then. Null if there is none, or it is not certain yet.
    // Every rank must call it.
    const Batch* peek();

    bool is_at_end() const { return loading_.empty(); }  // after a call of next()

    // After the end, for another pass. What has been counted or warned of is not again.
    void rewind() { batches_done_ = place_ = next_place_ = 0; }

    DataPosition position() const { return {place_, tally_}; }
    // Before the first call of next(). The skipped samples' places are filled in here.
    void resume(int64_t batches_done, const DataPosition& position);

    // No batch gets less recomputation than this. Unless it has been set, the first batch sets it.
    Recompute least_recompute() const { return options_.packing.limits.begin()->first; }
    void set_least_recompute(Recompute least);

    const LoaderOptions& options() const { return options_; }
    const DataTally& tally() const { return tally_; }
    int64_t bytes_read() const { return bytes_read_; }

private:
    struct Measured {
        std::vector<SampleReport> reports;
        std::string serialized;
    };
    struct Loaded {
        Batch batch;
        std::vector<SampleReport> failures;
        int64_t excess = 0;  // see LoaderOptions::excess
        bool is_last_way = false;
    };
    struct Decoding {
        const SampleReport* sample;
        PackedSamples* packed;
        PixelJob job;
    };
    struct Loading {
        std::vector<SampleReport> samples;
        int64_t span = 0;  // of the queue, with the samples that are skipped
        int way = 0;       // among PackingRules::ways_for(samples)
        std::future<Loaded> loaded;
        std::optional<Loaded> agreed;  // once all ranks have that
    };

    std::vector<SampleReport> opening_samples();
    void measure(std::vector<SampleReport>& reports, int64_t due);
    void start_measuring();
    bool extend_queue();
    bool is_skipped(const SampleReport& report) const;
    bool start_loading();
    void launch(Loading& loading);
    void load_ahead();
    void drop_loading();
    Loaded load(const std::vector<SampleReport>& samples, int way);
    std::vector<SampleReport> decode(const std::vector<Decoding>& list, int64_t due);
    Loaded& wait_for(Loading& loading);
    std::optional<Batch> finish_loading();
    void agree_on(Loaded& loaded) const;
    void take_note(const SampleReport& report);
    void reject(const SampleReport& report);
    void check_some_are_useful() const;

    const SampleReader& reader_;
    LoaderOptions options_;
    SampleOrder order_;
    int64_t place_ = 0;
    int64_t next_place_ = 0;  // the first that has not been handed out for measuring
    int64_t batches_done_ = 0;
    std::atomic<int64_t> bytes_read_;
    std::map<int64_t, SampleReport> opening_;  // by index: read by the opening check, and waiting for their turn
    std::deque<SampleReport> queue_;           // measured, and not yet trained on
    DataTally tally_;
    fs::path unlabelled_file_;  // of the first such sample
    std::vector<bool> noted_;
    std::set<int64_t> bad_;
    std::set<std::string> warned_;
    bool has_least_recompute_ = false;

    // The futures wait for their work when they go, so they come after all that it uses.
    std::atomic<bool> dropping_ = false;
    Allowance decoding_memory_;
    Workers workers_;
    std::future<Measured> measuring_;
    std::deque<Loading> loading_;  // the next batches
};

}  // namespace titanite
