// titanite inspect: every sample's tokens and labels as JSON, or a summary of the data set.
#include <numeric>

#include "commands/commands.h"
#include "commands/setup.h"
#include "core/json.h"
#include "core/log.h"
#include "core/text.h"

namespace titanite {
namespace {

Json to_json(const Sample& sample, const Place& place) {
    Json images = Json::array();
    for (const SampleImage& image : sample.images) {
        images.push_back({{"path", image.source.name()}, {"grid", {image.grid.rows, image.grid.columns}}});
    }
    return {{"input_ids", sample.input_ids}, {"labels", sample.labels},     {"images", images},
            {"cut", sample.cut > 0},         {"file", place.file.string()}, {"line", place.line}};
}

// Supervised tokens stand between ⟦ and ⟧, and a run of image tokens is shown once, with its length.
std::string to_text(const Sample& sample, const Encoder& encoder) {
    std::string text;
    bool supervised = false;
    auto image = sample.images.begin();
    for (int64_t i = 0; i < std::ssize(sample.input_ids); i++) {
        if (supervised != (sample.labels[i] != no_label)) text += std::exchange(supervised, !supervised) ? "⟧" : "⟦";
        text += encoder.tokenizer().decode(sample.input_ids[i]);
        if (image == sample.images.end() || image->first_token != i) continue;
        const int64_t tokens = encoder.options().images->tokens((image++)->grid);
        text += fmt::format("×{}", tokens);
        i += tokens - 1;
    }
    return printable(supervised ? text + "⟧" : text);
}

struct Summary {
    std::vector<int64_t> lengths;
    int64_t labels = 0;
    int64_t images = 0;
    int64_t cut = 0;
    int64_t unlabelled = 0;
    int64_t skipped = 0;

    void add(const SampleReport& report) {
        lengths.push_back(report.shape.tokens);
        labels += report.shape.labels;
        images += std::ssize(report.shape.images);
        cut += report.cut ? 1 : 0;
        unlabelled += report.shape.labels == 0 ? 1 : 0;
    }

    void print() {
        std::sort(lengths.begin(), lengths.end());
        fmt::print("{}, {}, {} supervised, {}\n", count_of(std::ssize(lengths), "sample"),
                   count_of(std::accumulate(lengths.begin(), lengths.end(), int64_t{0}), "token"), format_count(labels),
                   count_of(images, "image"));
        fmt::print("tokens in a sample: least {}, median {}, most {}\n", lengths.front(), lengths[lengths.size() / 2],
                   lengths.back());
        fmt::print("cut: {}, without a supervised token: {}, skipped as bad: {}\n", cut, unlabelled, skipped);
    }
};

}  // namespace

void run_inspect(const Options& options) {
    constexpr size_t samples_shown = 3;
    const ModelSource source(options);
    const Dataset dataset = open_dataset(options);
    const SampleReader reader(dataset, source.encoder, {});
    Summary summary;
    std::set<std::string> warned;
    for (int64_t index = 0; index < dataset.size(); index++) {
        const Place place = dataset.place(index);
        SampleReport report{.index = index};
        PackedSamples decoded;  // only to find the images that cannot be
        int64_t bytes_read = 0;
        const Sample sample = reader.read(report, &decoded, bytes_read);
        if (!report.problem.empty()) {
            stop_unless_skippable(report, place, options.bad_samples == "skip");
            log::warning(fmt::format("skipping {}: {}", place.text(), report.problem));
            summary.skipped++;
            continue;
        }
        for (const std::string& warning : report.warnings) {
            if (warned.insert(warning).second) log::warning(place.text() + ": " + warning);
        }
        if (options.json) {
            fmt::print("{}", json_line(to_json(sample, place)));
        } else if (summary.lengths.size() < samples_shown) {
            fmt::print("--- {}\n{}\n", printable(place.text()), to_text(sample, source.encoder));
        }
        summary.add(report);
    }
    if (summary.lengths.empty()) throw InputError("every sample is bad");
    if (!options.json) summary.print();
}

}  // namespace titanite
