#include "commands/setup/open_data.h"

#include <omp.h>

#include "commands/setup/data_flags.h"
#include "core/json.h"
#include "data/files/folders.h"
#include "data/loader.h"

namespace titanite {
namespace {

struct Opened {
    Dataset dataset;
    std::vector<int64_t> ends;  // of each entry's samples
};

bool takes_held_out_files(const DataSettings& settings, DataUse use) {
    return use == DataUse::scoring && !settings.eval_split;
}

// One for each entry, or none.
std::vector<double> weights_of(const DataSettings& settings, DataUse use) {
    if (takes_held_out_files(settings, use)) return {};
    return parse_data_weights(settings.weights, settings.files.size());
}

// An entry whose weight is 0 is not opened.
Opened open_files(const DataSettings& settings, bool held_out, const std::vector<double>& weights,
                  const Encoder& encoder, Joining joining) {
    const std::shared_ptr<FeatureRules>& features = encoder.options().features;
    if (features && held_out) features->criteo.close();
    std::vector<fs::path> paths;
    std::vector<int64_t> ends;
    for (size_t entry = 0; entry < settings.files.size(); entry++) {
        if (!weights.empty() && weights[entry] == 0) continue;
        std::ranges::copy(list_data_files({settings.files[entry]}, held_out, features != nullptr),
                          std::back_inserter(paths));
        ends.push_back(std::ssize(paths));
    }
    const RecordRules rules{{settings.media_roots.begin(), settings.media_roots.end()},
                            parse_columns(settings.columns, features != nullptr),
                            encoder.options().images.has_value(),
                            encoder.options().use,
                            features};
    joining.seq_len = settings.seq_len.value_or(0);
    joining.encoder = &encoder;
    joining.threads = omp_get_max_threads();
    const Dataset dataset(paths, rules, settings.seq_len ? std::optional(joining) : std::nullopt);
    if (!held_out) dataset.check_columns();  // the flag may be meant for the run's training data alone
    for (int64_t& end : ends) end = dataset.samples_before(end);
    return {dataset, ends};
}

void stop_at_known_fault(const DataSettings& settings, const Dataset& dataset, const Encoder& encoder) {
    const std::optional<int64_t> index = dataset.first_bad_sample();
    if (!index) return;
    SampleReport report{.index = *index};
    int64_t bytes_read = 0;
    SampleReader(dataset, encoder, {}).read(report, nullptr, bytes_read);
    stop_unless_skippable(report, dataset.place(*index), settings.skip_bad_samples);
}

// `eval` gets an --eval-split only from a run's config.
Dataset part_for(DataUse use, const Opened& all, std::optional<double> split, std::vector<double> weights) {
    Dataset kept = split ? all.dataset.holding_out(*split) : all.dataset;
    if (use == DataUse::scoring) return split ? kept.held_out() : kept;
    std::erase(weights, 0);
    if (!weights.empty()) kept.mix(all.ends, weights);
    return kept;
}

}  // namespace

Dataset open_dataset(const DataSettings& settings, const Encoder& encoder) {
    const std::vector<double> weights = weights_of(settings, DataUse::training);
    return part_for(DataUse::training, open_files(settings, false, weights, encoder, {}), settings.eval_split, weights);
}

Dataset open_dataset(const DataSettings& settings, DataUse use, const Encoder& encoder, const World& world,
                     bool reads) {
    const std::vector<double> weights = weights_of(settings, use);
    const std::vector<int> reading = world.all_gather_values(reads ? 1 : 0);
    const auto among_readers = [&](std::string_view mine) {
        std::vector<std::string> all = world.all_gather(mine);
        std::vector<std::string> parts;
        for (int rank = 0; rank < world.size(); rank++) {
            if (reading[rank] == 1) parts.push_back(std::move(all[rank]));
        }
        return parts;
    };
    std::optional<Opened> opened;
    if (reads) {
        opened = open_files(settings, takes_held_out_files(settings, use), weights, encoder,
                            {.reader = static_cast<int>(std::count(reading.begin(), reading.begin() + world.rank(), 1)),
                             .readers = static_cast<int>(std::count(reading.begin(), reading.end(), 1)),
                             .exchange = among_readers});
        stop_at_known_fault(settings, opened->dataset, encoder);
    } else if (settings.seq_len) {
        among_readers("");
    }
    const std::vector<std::string> sizes = among_readers(opened ? Json(opened->ends).dump() : "");
    if (std::count(sizes.begin(), sizes.end(), sizes[0]) != std::ssize(sizes))
        throw InputError("the ranks see different data; give them all the same files");
    const std::vector<int64_t> ends = Json::parse(sizes[0]);
    return part_for(use, opened.value_or(Opened{Dataset(ends.back()), ends}), settings.eval_split, weights);
}

std::string skipped_line(const Place& place, const std::string& problem) {
    Json line = place.json();
    line["reason"] = problem;
    return json_line(line);
}

}  // namespace titanite
