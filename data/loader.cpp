#include "data/loader.h"

#include "core/error.h"
#include "core/log.h"
#include "data/media/video.h"

namespace titanite {
namespace {

// What each rank checks, at most, before the run starts. Past the last two it reads images' headers, but no pixels.
constexpr int64_t opening_samples = 2000;
constexpr int64_t opening_tokens = 2'000'000;  // of text
constexpr int64_t opening_images = 20'000;
constexpr int64_t opening_video_files = 10;  // each is read whole
constexpr int64_t opening_bytes = 16 << 20;
constexpr int64_t opening_patches = 100'000;

constexpr size_t most_warnings = 10;

}  // namespace

void stop_unless_skippable(const SampleReport& report, const Place& place, bool skip_bad_samples) {
    if (report.fatal) throw BadSampleError("{}: {}", place.text(), report.problem);
    if (!skip_bad_samples)
        throw BadSampleError("{}: {}\nTo leave such samples out, pass --bad-samples skip", place.text(),
                             report.problem);
}

Loader::Loader(const SampleReader& reader, LoaderOptions options)
    : reader_(reader),
      options_(std::move(options)),
      order_(reader.dataset().size(), options_.shuffle_seed),
      bytes_read_(reader.dataset().bytes_indexed()),
      noted_(reader.dataset().size()) {}

void Loader::check_opening_samples() {
    if (options_.skip_bad_samples) return;
    const int64_t count = std::min(reader_.dataset().size(), opening_samples * options_.readers);
    // Where that is all of them, file order finds the first bad line.
    const auto index_at = [&](int64_t place) { return count == reader_.dataset().size() ? place : order_.at(place); };
    Work work;
    int64_t patches = 0;
    int64_t text_tokens = 0;
    int64_t images = 0;
    int64_t video_files = 0;
    for (int64_t place = options_.reader; place < count && work.reports.empty(); place += options_.readers) {
        if (text_tokens > opening_tokens || !reader_.dataset().is_open()) break;
        if (images >= opening_images || video_files >= opening_video_files) break;
        const bool decode = work.bytes_read < opening_bytes && patches < opening_patches;
        SampleReport report{place, index_at(place)};
        PackedSamples pack;
        for (const SampleImage& image : reader_.read(report, decode ? &pack : nullptr, work.bytes_read).images) {
            images++;
            video_files += image.video && image.video->is_file() && image.pair == 0 ? 1 : 0;
        }
        patches += report.shape.patches();
        text_tokens += report.shape.tokens - reader_.image_tokens(report.shape);
        if (!report.problem.empty()) work.reports.push_back(report);
    }
    for (const SampleReport& report : exchange(work)) reject(report);
}

std::optional<Batch> Loader::next() {
    while (batches_done_ != options_.batches) {
        if (!loading_.valid()) start_loading();
        Work work = loading_.get();
        const std::vector<SampleReport> failures = exchange(work);
        for (const SampleReport& failure : failures) {
            reject(failure);
            std::erase_if(queue_, [&](const SampleReport& report) { return report.index == failure.index; });
        }
        if (!failures.empty()) continue;  // and plan the batch again without them

        const BatchPlan& plan = work.batch.plan;
        for (size_t i = 0; i < plan.samples.size(); i++, queue_.pop_front()) take_note(queue_.front());
        check_some_are_useful();
        if (plan.samples.empty()) break;
        if (plan.labels == 0 && options_.need_labels) {
            tally_.unlabelled_batches++;
            continue;
        }
        if (++batches_done_ != options_.batches) start_loading();
        return std::move(work.batch);
    }
    return std::nullopt;
}

void Loader::resume(int64_t batches_done, const DataPosition& position) {
    batches_done_ = batches_done;
    place_ = next_place_ = position.place;
    tally_ = position.tally;
    for (DataTally::Skipped& skipped : tally_.skipped) {
        skipped.place = reader_.dataset().place(skipped.index);
        bad_.insert(skipped.index);
    }
    for (int64_t place = 0; place < std::min(place_, reader_.dataset().size()); place++)
        noted_[order_.at(place)] = true;
}

// Hands out the next batch_size places. If the run has none left, `measuring_` stays empty.
void Loader::start_measuring() {
    const int64_t last =
        options_.epochs ? *options_.epochs * reader_.dataset().size() : std::numeric_limits<int64_t>::max();
    const int64_t end = std::min(last, next_place_ + options_.batch_size);
    if (next_place_ >= end) return;
    Work work;
    for (; next_place_ < end; next_place_++) {
        if (reader_.dataset().is_open() && next_place_ % options_.readers == options_.reader)
            work.reports.push_back({next_place_, order_.at(next_place_)});
    }
    measuring_ = std::async(std::launch::async, [&reader = reader_, work = std::move(work)]() mutable {
        for (SampleReport& report : work.reports) reader.read(report, nullptr, work.bytes_read);
        return std::move(work);
    });
}

// Unless they are to be skipped, bad samples join the queue too: they stop the run only when their batch comes up.
void Loader::fill_queue() {
    while (std::ssize(queue_) < options_.batch_size) {
        if (!measuring_.valid()) start_measuring();
        if (!measuring_.valid()) return;
        for (SampleReport& report : exchange(measuring_.get())) {
            if (!report.problem.empty() && !report.fatal && options_.skip_bad_samples) reject(report);
            if (!bad_.contains(report.index)) queue_.push_back(std::move(report));
        }
        check_some_are_useful();
    }
}

void Loader::start_loading() {
    fill_queue();
    if (!measuring_.valid()) start_measuring();
    std::vector<SampleReport> samples(queue_.begin(),
                                      queue_.begin() + std::min(std::ssize(queue_), options_.batch_size));
    loading_ = std::async(std::launch::async, [this, samples = std::move(samples)] { return load(samples); });
}

// Its reports are of the samples that failed.
Loader::Work Loader::load(const std::vector<SampleReport>& samples) const {
    Work work;
    std::vector<SampleShape> shapes;
    for (const SampleReport& sample : samples) {
        shapes.push_back(sample.shape);
        if (!sample.problem.empty()) work.reports.push_back(sample);
    }
    if (!work.reports.empty()) return work;
    const BatchPlan& plan = work.batch.plan =
        plan_batch(std::move(shapes), options_.data_ranks, options_.micro_tokens, options_.least_rounds);
    for (int micro_batch = 0; micro_batch < std::ssize(plan.packs[0]); micro_batch++) {
        PackedSamples& packed = work.batch.packs.emplace_back();
        for (const auto& [sample, parts] : options_.needs(plan, micro_batch)) {
            if (!reader_.dataset().is_open()) {
                packed.append(Sample::blank(plan.samples[sample]), reader_.processor(), work.bytes_read, parts);
                continue;
            }
            SampleReport report = samples[sample];
            reader_.read(report, &packed, work.bytes_read, parts);
            if (report.problem.empty() && report.shape != samples[sample].shape) {
                report.where = reader_.dataset().place(report.index);
                report.problem = "it changed while it was being read";
            }
            if (!report.problem.empty()) work.reports.push_back(report);
        }
    }
    return work;
}

std::vector<SampleReport> Loader::exchange(const Work& work) {
    bytes_read_ += work.bytes_read;
    return merge_reports(options_.all_gather(serialize(work.reports)));
}

void Loader::take_note(const SampleReport& report) {
    place_ = report.place + 1;
    if (noted_[report.index]) return;
    noted_[report.index] = true;
    tally_.cut += report.cut ? 1 : 0;
    if (report.shape.labels == 0 && tally_.unlabelled++ == 0) unlabelled_file_ = report.where.file;
    const auto warn_once = [&](const std::string& warning) {
        if (warned_.size() < most_warnings && warned_.insert(warning).second) {
            log::warning(report.where.text() + ": " + warning);
        }
    };
    for (const std::string& warning : report.warnings) warn_once(warning);
    if (report.shape.labels > 0) return;
    warn_once(report.shape.tokens == 1 ? "this sample is a single token, which nothing predicts"
                                       : "this sample has no supervised token; a chat needs an assistant turn");
}

void Loader::reject(const SampleReport& report) {
    const Place& place = report.where;
    stop_unless_skippable(report, place, options_.skip_bad_samples);
    if (!bad_.insert(report.index).second) return;
    tally_.skipped.push_back({report.index, place, report.problem});
    if (tally_.skipped.size() <= most_warnings)
        log::warning(fmt::format("skipping {}: {}", place.text(), report.problem));
}

// Otherwise a run of so many steps would go round the data for ever.
void Loader::check_some_are_useful() const {
    const Dataset& dataset = reader_.dataset();
    if (std::ssize(bad_) == dataset.size()) {
        throw InputError("every sample is bad. The first is {}: {}", tally_.skipped[0].place.text(),
                         tally_.skipped[0].problem);
    }
    if (std::ssize(bad_) + tally_.unlabelled >= dataset.size()) {
        throw InputError("{}: no sample has a supervised token, so there is no loss. A chat needs an assistant turn",
                         unlabelled_file_.string());
    }
}

}  // namespace titanite
