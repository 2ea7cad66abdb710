// titanite inspect: every sample's tokens and labels as JSON or, for people, the first few and a summary.
// Either way it reads all samples, and lists all the bad ones.
#include <omp.h>
#include <unistd.h>

#include "commands/commands.h"
#include "commands/data_summary.h"
#include "commands/setup/model_source.h"
#include "commands/setup/open_data.h"
#include "core/json.h"
#include "core/log.h"
#include "core/text.h"
#include "data/loader.h"
#include "data/media/video.h"
#include "data/workers.h"

namespace titanite {
namespace {

constexpr int64_t samples_per_thread = 64;  // in memory at once

Json sequence_json(const Sample& sample) {
    Json line{{"input_ids", sample.input_ids}, {"labels", sample.labels}, {"images", Json::array()}};
    for (const SampleImage& image : sample.images) {
        if (image.pair > 0) continue;
        Json entry{{"path", image.source.name()},
                   {"grid", {image.grid.rows, image.grid.columns}},
                   {"width", image.size.width},
                   {"height", image.size.height}};
        if (image.video) entry["frames"] = image.video->frames();
        line[image.video ? "videos" : "images"].push_back(entry);
    }
    return line;
}

std::string to_json(const Sample& sample, const Place& place) {
    const std::vector<Sample> sides = sample.sides();
    Json line = sides.size() == 1 ? sequence_json(sample)
                                  : Json{{"chosen", sequence_json(sides[0])}, {"rejected", sequence_json(sides[1])}};
    line["cut"] = sample.cut > 0;
    line.update(place.json());
    if (!sample.warnings.empty()) line["warnings"] = sample.warnings;
    return line.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n";  // in ASCII, which no terminal obeys
}

bool wants_colour(std::optional<bool> asked) {
    if (asked) return *asked;
    const char* refused = std::getenv("NO_COLOR");
    return isatty(STDOUT_FILENO) != 0 && (refused == nullptr || *refused == 0);
}

// Supervised tokens stand between ⟦ and ⟧, and a run of image tokens is shown once, with its length.
std::string to_text(const Sample& sample, const Encoder& encoder, bool colour) {
    std::string text;
    auto image = sample.images.begin();
    for (int64_t i = 0; i < std::ssize(sample.input_ids);) {
        const bool supervised = sample.labels[i] != no_label;
        std::string run;
        for (; i < std::ssize(sample.input_ids) && (sample.labels[i] != no_label) == supervised; i++) {
            run += encoder.tokenizer().decode(sample.input_ids[i]);
            if (image == sample.images.end() || image->first_token != i) continue;
            const int64_t tokens = encoder.options().images->tokens((image++)->grid);
            run += fmt::format("×{}", tokens);
            i += tokens - 1;
        }
        run = printable(run);
        text += !supervised ? run : colour ? "\033[1;32m⟦" + run + "⟧\033[0m" : "⟦" + run + "⟧";
    }
    return text.ends_with('\n') ? text : text + "\n";
}

void show(const Sample& sample, const Place& place, const Encoder& encoder, bool colour) {
    const SampleShape shape = sample.shape();
    std::string head = fmt::format("--- {} ({}, {} supervised{})\n", place.text(), count_of(shape.tokens, "token"),
                                   format_count(shape.labels),
                                   sample.cut > 0 ? fmt::format(", {} cut off", format_count(sample.cut)) : "");
    for (const SampleImage& image : sample.images) {
        if (image.pair > 0) continue;
        head += fmt::format("    {}: {}\n", image.source.name(), describe_resizing(image, *encoder.options().images));
    }
    log::end_progress();
    const std::vector<Sample> sides = sample.sides();
    std::string text = to_text(sides[0], encoder, colour);
    if (sides.size() > 1)
        text = fmt::format("--- chosen\n{}--- rejected\n{}", text, to_text(sides[1], encoder, colour));
    fmt::print("{}{}\n", printable(head), text);
}

std::pair<SampleReport, Sample> read_sample(const SampleReader& reader, int64_t index) {
    SampleReport report{.index = index};
    PackedSamples decoded;  // only to find the images that cannot be
    int64_t bytes_read = 0;
    Sample sample = reader.read(report, &decoded, bytes_read, {.tokens = false});
    return {std::move(report), std::move(sample)};
}

}  // namespace

void run_inspect(const Settings& settings) {
    if (settings.machine.threads) omp_set_num_threads(static_cast<int>(*settings.machine.threads));
    const ModelSource source(settings.model, Command::inspect);
    const Dataset dataset = open_dataset(settings.data, source.encoder);
    const SampleReader reader(dataset, source.encoder, {});
    const bool skip = settings.data.skip_bad_samples;
    const int64_t threads = omp_get_max_threads();
    DataSummary summary(settings.batch, settings.seed, skip, dataset, source.encoder);
    int64_t bad = 0;
    std::set<std::string> warned;
    log::Pace pace;
    for (int64_t first = 0; first < dataset.size(); first += threads * samples_per_thread) {
        const auto round = map_on_threads(std::min(threads * samples_per_thread, dataset.size() - first), threads,
                                          [&](int64_t index) { return read_sample(reader, first + index); });
        for (const auto& [report, sample] : round) {
            const Place place = dataset.place(report.index);
            if (!report.problem.empty()) {
                stop_unless_skippable(report, place, true);
                log::note(fmt::format("{}{}: {}", skip ? "warning: skipping " : "", place.text(), report.problem));
                bad++;
                continue;
            }
            for (const std::string& warning : report.warnings) {
                if (warned.insert(warning).second) log::warning(place.text() + ": " + warning);
            }
            if (settings.json) {
                fmt::print("{}", to_json(sample, place));
            } else if (summary.samples() < settings.inspect.show) {
                show(sample, place, source.encoder, wants_colour(settings.inspect.color));
            }
            summary.add(report.index, sample);
        }
        if (log::on_terminal() && pace.is_due()) log::progress(fmt::format("sample {}/{}", first, dataset.size()));
    }
    log::end_progress();
    if (summary.samples() == 0) throw InputError("every sample is bad; correct them as listed above");
    if (!settings.json) fmt::print("{}", printable(summary.text(bad)));
    if (bad == 0) return;
    const std::string count = fmt::format("{} of {}", count_of(bad, "bad sample"), format_count(dataset.size()));
    if (!skip) throw InputError("{}, listed above\nTo leave such samples out, pass --bad-samples skip", count);
    log::warning("skipped " + count);
}

}  // namespace titanite
