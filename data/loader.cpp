#include "data/loader.h"

#include "core/error.h"
#include "core/log.h"
#include "data/media/video.h"

namespace titanite {
namespace {

// What each rank checks, at most, before the run starts. Past its bytes or patches it reads images' headers, but no
// pixels.
constexpr int64_t opening_count = 2000;
constexpr int64_t opening_tokens = 2'000'000;  // of text
constexpr int64_t opening_images = 20'000;
constexpr int64_t opening_video_files = 10;  // each is read whole
constexpr int64_t opening_bytes = 16 << 20;
constexpr int64_t opening_patches = 100'000;
constexpr int64_t opening_bytes_kept = 64 << 20;  // records may hold their images

constexpr int64_t decoding_bytes = int64_t{2} << 30;  // for all the images that a rank is decoding, at their full size

// Measuring is quick, and the calling thread waits for it before it can start another batch.
constexpr int64_t at_once = -1;

constexpr size_t most_warnings = 10;

std::vector<SampleShape> shapes_of(const std::vector<SampleReport>& samples) {
    std::vector<SampleShape> shapes;
    shapes.reserve(samples.size());
    for (const SampleReport& sample : samples) shapes.push_back(sample.shape);
    return shapes;
}

// What decoding a still image will read.
int64_t stored_bytes(const SampleImage& image) {
    std::error_code unreadable;
    const auto bytes = image.video || image.source.bytes ? 0 : fs::file_size(image.source.path, unreadable);
    return unreadable ? 0 : static_cast<int64_t>(bytes);
}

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
      order_(reader.dataset().order(options_.shuffle_seed)),
      bytes_read_(reader.dataset().bytes_indexed()),
      noted_(reader.dataset().size()),
      decoding_memory_(decoding_bytes),
      workers_(options_.threads) {}

// --- Before the run

// This rank's are those that it will have to measure anyway.
std::vector<SampleReport> Loader::opening_samples() {
    const Dataset& dataset = reader_.dataset();
    const int64_t count = std::min(dataset.size(), opening_count * options_.readers);
    std::vector<SampleReport> samples;
    for (int64_t place = options_.reader; place < count && dataset.is_open(); place += options_.readers) {
        const int64_t index = order_.at(place);
        samples.push_back({count == dataset.size() ? index : place, index});  // file order finds the first bad line
    }
    std::ranges::sort(samples, {}, &SampleReport::place);
    return samples;
}

void Loader::check_opening_samples() {
    if (options_.skip_bad_samples) return;
    const std::vector<SampleReport> samples = opening_samples();
    Loaded found;
    int64_t bytes = 0;
    int64_t patches = 0;
    int64_t text_tokens = 0;
    int64_t images = 0;
    int64_t video_files = 0;
    const auto is_enough = [&] {
        return text_tokens > opening_tokens || images >= opening_images || video_files >= opening_video_files;
    };
    // The rounds grow, so that slow samples do not take it far past its limits.
    for (auto first = samples.begin(); first != samples.end() && found.failures.empty() && !is_enough();) {
        const int64_t count = options_.threads + std::min<int64_t>((first - samples.begin()) / 2, 64);
        std::vector<SampleReport> round(first, first + std::min<int64_t>(count, samples.end() - first));
        first += std::ssize(round);
        measure(round, at_once);

        std::deque<PackedSamples> micro_batches;
        std::vector<Decoding> list;
        for (const SampleReport& report : round) {
            if (is_enough()) break;
            if (!report.problem.empty()) {
                found.failures.push_back(report);
                break;
            }
            const Sample& sample = *report.sample;
            if (bytes < opening_bytes && patches < opening_patches && !sample.images.empty()) {
                PackedSamples& packed = micro_batches.emplace_back();
                for (PixelJob& job : packed.lay_out(sample, reader_.processor(), {.tokens = false})) {
                    bytes += stored_bytes(*job.image);
                    list.push_back({&report, &packed, std::move(job)});
                }
            }
            for (const SampleImage& image : sample.images)
                video_files += image.video && image.video->is_file() && image.pair == 0 ? 1 : 0;
            images += std::ssize(sample.images);
            bytes += sample.bytes_read;
            patches += report.shape.patches();
            text_tokens += report.shape.tokens - reader_.image_tokens(report.shape);
            if (bytes < opening_bytes_kept) opening_.emplace(report.index, report);
        }
        std::ranges::move(decode(list, at_once), std::back_inserter(found.failures));
    }
    agree_on(found);
    for (const SampleReport& report : found.failures) reject(report);
}

void Loader::set_least_recompute(Recompute least) {
    has_least_recompute_ = true;
    MemoryLimits& limits = options_.packing.limits;
    const auto first = limits.find(least);
    if (first == limits.begin() || first == limits.end()) return;
    drop_loading();
    limits.erase(limits.begin(), first);
}

void Loader::resume(int64_t batches_done, const DataPosition& position) {
    batches_done_ = batches_done;
    place_ = next_place_ = position.place;
    tally_ = position.tally;
    for (DataTally::Skipped& skipped : tally_.skipped) {
        skipped.place = reader_.dataset().place(skipped.index);
        bad_.insert(skipped.index);
    }
    for (int64_t place = 0; place < std::min(place_, order_.first_pass()); place++) noted_[order_.at(place)] = true;
}

// --- Taking a batch

std::optional<Batch> Loader::next() {
    for (load_ahead(); !loading_.empty(); load_ahead()) {
        std::optional<Batch> batch = finish_loading();
        if (!batch) continue;
        if (batch->plan.labels == 0 && options_.need_labels) {
            tally_.unlabelled_batches++;
            continue;
        }
        batches_done_++;
        if (!has_least_recompute_) set_least_recompute(batch->plan.recompute);
        load_ahead();
        return batch;
    }
    return std::nullopt;
}

const Batch* Loader::peek() {
    if (loading_.empty()) return nullptr;
    const Loaded& loaded = wait_for(loading_.front());
    const bool is_left_out = loaded.batch.plan.labels == 0 && options_.need_labels;
    return loaded.failures.empty() && loaded.excess == 0 && !is_left_out ? &loaded.batch : nullptr;
}

Loader::Loaded& Loader::wait_for(Loading& loading) {
    if (!loading.agreed) agree_on(loading.agreed.emplace(loading.loaded.get()));
    return *loading.agreed;
}

// Waits for the next batch. Nothing if it has to be planned again. All that the user hears of the data is said here,
// and not as far ahead as the loader happens to be.
std::optional<Batch> Loader::finish_loading() {
    Loading& loading = loading_.front();
    Loaded loaded = std::move(wait_for(loading));
    loading.agreed.reset();
    const auto end = queue_.begin() + loading.span;
    for (auto report = queue_.begin(); report != end; ++report) {
        if (is_skipped(*report) && !bad_.contains(report->index)) reject(*report);
    }
    if (!loaded.failures.empty()) {  // the samples after them move up, so every batch changes
        drop_loading();
        for (const SampleReport& failure : loaded.failures) reject(failure);
        return std::nullopt;
    }
    if (loaded.excess > 0) {
        if (loaded.is_last_way) options_.refuse(batches_done_ + 1, loaded.excess);
        loading.way++;
        launch(loading);
        return std::nullopt;
    }
    for (const SampleReport& sample : loading.samples) take_note(sample);
    queue_.erase(queue_.begin(), end);
    loading_.pop_front();
    check_some_are_useful();
    return std::move(loaded.batch);
}

// Makes it say what went wrong on any rank.
void Loader::agree_on(Loaded& loaded) const {
    std::vector<std::string> all =
        options_.all_gather(fmt::format("{} {}", loaded.excess, serialize(loaded.failures, 0)));
    for (std::string& theirs : all) {
        loaded.excess = std::max<int64_t>(loaded.excess, std::stoll(theirs));
        theirs.erase(0, theirs.find(' ') + 1);
    }
    loaded.failures = merge_reports(all);
}

// --- The first round: measuring

// Reads those that this rank does not have yet.
void Loader::measure(std::vector<SampleReport>& reports, int64_t due) {
    std::vector<SampleReport*> unread;
    for (SampleReport& report : reports) {
        if (!report.sample) unread.push_back(&report);
    }
    workers_.for_each(std::ssize(unread), due, [&](int64_t turn) {
        int64_t bytes = 0;
        unread[turn]->sample = std::make_shared<const Sample>(reader_.read(*unread[turn], nullptr, bytes));
        bytes_read_ += bytes;
    });
}

// Hands out the next batch_size places. If the run has none left, `measuring_` stays empty.
void Loader::start_measuring() {
    const int64_t last =
        options_.epochs ? *options_.epochs * reader_.dataset().size() : std::numeric_limits<int64_t>::max();
    const int64_t end = std::min(last, next_place_ + options_.batch_size);
    if (next_place_ >= end) return;
    std::vector<SampleReport> reports;
    for (; next_place_ < end; next_place_++) {
        if (!reader_.dataset().is_open() || next_place_ % options_.readers != options_.reader) continue;
        SampleReport& report = reports.emplace_back();
        const int64_t index = order_.at(next_place_);
        if (auto known = opening_.extract(index)) report = std::move(known.mapped());
        report.place = next_place_;
        report.index = index;
    }
    measuring_ = std::async(std::launch::async, [this, reports = std::move(reports)]() mutable {
        measure(reports, at_once);
        std::string serialized = serialize(reports, options_.sent_tokens);
        return Measured{std::move(reports), std::move(serialized)};
    });
}

// False at the end of the data. Bad samples join the queue too: they count only when their batch comes up.
bool Loader::extend_queue() {
    if (!measuring_.valid()) start_measuring();
    if (!measuring_.valid()) return false;
    const Measured mine = measuring_.get();
    start_measuring();
    std::vector<SampleReport> all = merge_reports(options_.all_gather(mine.serialized));
    for (const SampleReport& report : mine.reports) all[report.place - all[0].place].sample = report.sample;
    std::ranges::move(all, std::back_inserter(queue_));
    return true;
}

// --- The second round: packing and decoding

void Loader::load_ahead() {
    while (std::ssize(loading_) < options_.ahead && batches_done_ + std::ssize(loading_) != options_.batches) {
        if (!start_loading()) break;
    }
}

bool Loader::is_skipped(const SampleReport& report) const {
    return bad_.contains(report.index) || (!report.problem.empty() && !report.fatal && options_.skip_bad_samples);
}

// Takes the next batch's samples from the queue. False if there are none, or none near enough to look ahead to.
bool Loader::start_loading() {
    int64_t first = 0;
    for (const Loading& earlier : loading_) first += earlier.span;
    Loading loading;
    while (std::ssize(loading.samples) < options_.batch_size) {
        if (first + loading.span == std::ssize(queue_) && !extend_queue()) break;
        const auto report = queue_.begin() + first + loading.span;
        if (!is_skipped(*report)) {
            loading.samples.push_back(*report);
            loading.span++;
        } else if (loading_.empty()) {  // its turn has come, and all the data may be like it
            if (!bad_.contains(report->index)) reject(*report);
            queue_.erase(report);
            check_some_are_useful();
        } else if (++loading.span > 4 * options_.batch_size + 64) {
            return false;
        }
    }
    if (loading.samples.empty()) return false;
    launch(loading_.emplace_back(std::move(loading)));
    return true;
}

void Loader::launch(Loading& loading) {
    loading.loaded = std::async(std::launch::async, [this, &loading] { return load(loading.samples, loading.way); });
}

void Loader::drop_loading() {
    dropping_ = true;
    loading_.clear();
    dropping_ = false;
}

Loader::Loaded Loader::load(const std::vector<SampleReport>& samples, int way) {
    Loaded loaded;
    std::ranges::copy_if(samples, std::back_inserter(loaded.failures),
                         [](const auto& one) { return !one.problem.empty(); });
    if (!loaded.failures.empty()) return loaded;
    std::vector<SampleShape> shapes = shapes_of(samples);
    const std::vector<PackingRules::Way> ways = options_.packing.ways_for(shapes);
    const BatchPlan& plan = loaded.batch.plan = options_.packing.plan(std::move(shapes), ways[way]);
    loaded.is_last_way = way + 1 == std::ssize(ways);

    std::vector<PackedSamples>& micro_batches = loaded.batch.micro_batches;
    micro_batches.resize(plan.micro_batches[0].size());
    std::vector<SampleReport> needed;
    std::vector<std::pair<PackedSamples*, SampleParts>> uses;  // of each of those
    for (int number = 0; number < std::ssize(micro_batches); number++) {
        for (auto& [sample, parts] : options_.needs(plan, number)) {
            SampleReport& report = needed.emplace_back(samples[sample]);
            if (!reader_.dataset().is_open())
                report.sample = std::make_shared<const Sample>(Sample::blank(report.shape));
            uses.emplace_back(&micro_batches[number], std::move(parts));
        }
    }
    const std::vector<SampleShape> expected = shapes_of(needed);
    const int64_t due = samples[0].place;
    measure(needed, due);

    std::vector<Decoding> list;
    for (size_t i = 0; i < needed.size(); i++) {
        SampleReport& report = needed[i];
        if (report.problem.empty() && report.shape != expected[i])
            reader_.blame(report, InputError("it changed while it was being read"));
        if (!report.problem.empty()) {
            loaded.failures.push_back(report);
            continue;
        }
        for (PixelJob& job : uses[i].first->lay_out(*report.sample, reader_.processor(), uses[i].second))
            list.push_back({&report, uses[i].first, std::move(job)});
    }
    if (loaded.failures.empty() && options_.excess) loaded.excess = options_.excess(loaded.batch);
    if (loaded.excess == 0) std::ranges::move(decode(list, due), std::back_inserter(loaded.failures));
    return loaded;
}

// Returns the samples that failed.
std::vector<SampleReport> Loader::decode(const std::vector<Decoding>& list, int64_t due) {
    for (const Decoding& item : list) item.packed->make_room_for_pixels(*reader_.processor());
    std::vector<std::optional<InputError>> errors(list.size());
    workers_.for_each(std::ssize(list), due, [&](int64_t turn) {
        if (dropping_) return;
        const Decoding& item = list[turn];
        const ImageSize size = item.job.image->size;
        int64_t bytes = 0;
        try {  // in RGB, and a second time for turning or resizing it
            decoding_memory_.spend(6 * size.width * size.height,
                                   [&] { item.packed->decode(item.job, *reader_.processor(), bytes); });
        } catch (const InputError& error) {
            errors[turn] = error;
        }
        bytes_read_ += bytes;
    });
    std::vector<SampleReport> failures;
    for (size_t i = 0; i < list.size(); i++) {
        if (errors[i]) reader_.blame(failures.emplace_back(*list[i].sample), *errors[i]);
    }
    return failures;
}

// --- The tally

void Loader::take_note(const SampleReport& report) {
    place_ = report.place + 1;
    if (noted_[report.index]) return;
    noted_[report.index] = true;
    tally_.cut += report.cut ? 1 : 0;
    if (report.shape.labels == 0 && tally_.unlabelled++ == 0) unlabelled_file_ = report.where.file;
    const auto warn_once = [&](const std::string& warning) {
        if (options_.warns && warned_.size() < most_warnings && warned_.insert(warning).second) {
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
    if (options_.warns && tally_.skipped.size() <= most_warnings)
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
