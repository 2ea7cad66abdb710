#include "commands/train/reference_scores.h"

#include <cmath>
#include <fstream>

#include "core/checksum.h"
#include "core/log.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "model/dpo.h"
#include "model/step.h"

namespace titanite {
namespace {

// Of all that decides the starting model, and how it rounds.
std::string heading_for(const Manifest& run) {
    Checksum sum;
    for (const auto& [name, value] : run.fixed) sum.add(name).add(value);
    for (const char* flag : {"--dtype", "--fp8"}) sum.add(run.free.contains(flag) ? run.free.at(flag) : "");
    return fmt::format("# pair, and log p of its chosen and its rejected answer, under the starting model {}",
                       sum.text());
}

// In so many places of the run's order, from `first` on, every sample comes up.
int64_t places_to_cover(const Dataset& dataset, int64_t first) {
    return (first == 0 ? 1 : 2) * dataset.order({}).first_pass();
}

}  // namespace

void ReferenceScores::keep_in(const fs::path& out, const Manifest& run) {
    std::vector<Entry> stored;
    world_->together([&] {
        if (world_->rank() == 0) stored = read_entries(out / "reference-scores.txt", heading_for(run));
    });
    share(stored);
}

// Each line ends with its checksum. The file is cut at the first that is not whole.
std::vector<ReferenceScores::Entry> ReferenceScores::read_entries(const fs::path& path, const std::string& heading) {
    std::vector<Entry> entries;
    std::ifstream stream(path);
    std::string line;
    int64_t bytes = std::getline(stream, line) && line == heading && !stream.eof() ? std::ssize(line) + 1 : 0;
    for (; bytes > 0 && std::getline(stream, line) && !stream.eof(); bytes += std::ssize(line) + 1) {
        const size_t end = line.rfind(' ');
        if (end == line.npos || Checksum().add(line.substr(0, end)).text() != line.substr(end + 1)) break;
        char* next = line.data();
        entries.push_back({std::strtoull(next, &next, 16), {std::strtof(next, &next), std::strtof(next, &next)}});
    }
    file_ = File::create(path, bytes);
    if (bytes == 0) file_->append(heading + "\n");
    return entries;
}

std::vector<ReferenceScores::Entry> ReferenceScores::share(const std::vector<Entry>& mine) {
    std::vector<Entry> added;
    for (const Entry& entry : world_->all_gather_lists<Entry>(mine)) {
        if (table_.emplace(entry.content, entry.score).second) added.push_back(entry);
    }
    return added;
}

bool ReferenceScores::has_all(const Table& table, const BatchPlan& plan) {
    return std::ranges::all_of(plan.samples, [&](const SampleShape& one) { return table.contains(one.pair.content); });
}

void ReferenceScores::score(Model& reference, const SampleReader& reader, const Loader& loader, const Manifest* resumed,
                            const std::function<bool()>& must_stop) {
    // A batch that has its scores needs no pixels. The loader's threads ask a copy, which does not change under them.
    const Table known = table_;
    const LoaderOptions& usual = loader.options();
    LoaderOptions options = usual;
    options.warns = false;
    options.needs = [&](const BatchPlan& plan, int number) {
        return has_all(known, plan) ? std::vector<std::pair<int, SampleParts>>() : usual.needs(plan, number);
    };
    options.excess = [&](const Batch& batch) {
        return has_all(known, batch.plan) || !usual.excess ? 0 : usual.excess(batch);
    };
    Loader ahead(reader, options);
    if (resumed != nullptr) ahead.resume(resumed->step, resumed->data);
    const int64_t first = ahead.position().place;
    const int64_t enough = places_to_cover(reader.dataset(), first);
    const int64_t to_come = options.batches ? (*options.batches - (resumed ? resumed->step : 0)) * options.batch_size
                                            : *options.epochs * reader.dataset().size() - first;

    const Stopwatch clock;
    log::Pace pace;
    int64_t scored = 0;
    for (int64_t done = 0; done < enough;) {
        const std::optional<Batch> batch = ahead.next();
        if (!batch) break;
        if (!has_all(table_, batch->plan)) scored += score_batch(reference, *batch);
        if (must_stop && std::ranges::max(world_->all_gather_values(must_stop() ? 1 : 0)) == 1) break;
        done = ahead.position().place - first;
        if (pace.is_due())
            log::progress(fmt::format("reference: pair {}/{}", done, std::max(done, std::min(enough, to_come))));
    }
    if (scored > 0)
        log::note(fmt::format("reference: scored {} in {:.3f} s", count_of(scored, "pair"), clock.seconds()));
}

int64_t ReferenceScores::score_batch(Model& reference, const Batch& batch) {
    const BatchPlan& plan = batch.plan;
    std::vector<Entry> mine;
    const BatchResult result = run_batch(reference, plan, batch.micro_batches, /*only_forward=*/true);
    result.for_each_sample(plan, [&](int sample, std::span<const LabelScore> labels) {
        const PairShape& pair = plan.samples[sample].pair;
        mine.push_back({pair.content, score_pair(labels, pair)});
    });
    const std::vector<Entry> added = share(mine);
    std::string lines;
    for (const auto& [content, score] : added) {
        if (!std::isfinite(score.chosen + score.rejected))
            throw RunError("the reference's score of a pair is not finite, so the model's weights are damaged");
        const std::string line = fmt::format("{:016x} {} {}", content, score.chosen, score.rejected);
        lines += fmt::format("{} {}\n", line, Checksum().add(line).text());
    }
    try {
        if (file_) file_->append(lines);
    } catch (const RunError& error) {
        log::warning(fmt::format("{}. A resumed run will have to score the pairs again", error.what()));
        file_.reset();
    }
    return std::ssize(added);
}

void ReferenceScores::attach(BatchPlan& plan) const {
    for (const SampleShape& sample : plan.samples) {
        if (sample.pair.rejected_tokens == 0) return;
        const auto found = table_.find(sample.pair.content);
        if (found == table_.end())
            throw InputError(
                "a pair, or its picture, has changed since the reference scored the data; a new start scores it");
        plan.reference.push_back(found->second);
    }
}

}  // namespace titanite
