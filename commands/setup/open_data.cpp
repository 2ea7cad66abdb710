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

// An entry whose weight is 0 is not opened.
Opened open_files(const Options& options, const Encoder& encoder, Joining joining) {
    const bool held_out = options.command == Command::eval && !options.eval_split;
    const std::vector<double> weights =
        held_out ? std::vector<double>() : parse_data_weights(options.data_weights, options.data.size());
    std::vector<fs::path> paths;
    std::vector<int64_t> ends;
    for (size_t entry = 0; entry < options.data.size(); entry++) {
        if (!weights.empty() && weights[entry] == 0) continue;
        std::ranges::copy(list_data_files({options.data[entry]}, held_out), std::back_inserter(paths));
        ends.push_back(std::ssize(paths));
    }
    const RecordRules rules{{options.media_roots.begin(), options.media_roots.end()},
                            parse_columns(options.columns),
                            encoder.options().images.has_value()};
    joining.seq_len = options.seq_len.value_or(0);
    joining.encoder = &encoder;
    joining.threads = options.threads.value_or(omp_get_max_threads());
    const Dataset dataset(paths, rules, options.seq_len ? std::optional(joining) : std::nullopt);
    if (!held_out) dataset.check_columns();  // the flag may be meant for the run's training data alone
    for (int64_t& end : ends) end = dataset.samples_before(end);
    return {dataset, ends};
}

void stop_at_known_fault(const Options& options, const Dataset& dataset, const Encoder& encoder) {
    const std::optional<int64_t> index = dataset.first_bad_sample();
    if (!index) return;
    SampleReport report{.index = *index};
    int64_t bytes_read = 0;
    SampleReader(dataset, encoder, {}).read(report, nullptr, bytes_read);
    stop_unless_skippable(report, dataset.place(*index), options.bad_samples == "skip");
}

// `eval` gets an --eval-split only from a run's config.
Dataset for_command(const Options& options, const Opened& all) {
    Dataset kept = options.eval_split ? all.dataset.holding_out(*options.eval_split) : all.dataset;
    if (options.command == Command::eval) return options.eval_split ? kept.held_out() : kept;
    std::vector<double> weights = parse_data_weights(options.data_weights, options.data.size());
    std::erase(weights, 0);
    if (!weights.empty()) kept.mix(all.ends, weights);
    return kept;
}

}  // namespace

Dataset open_dataset(const Options& options, const Encoder& encoder) {
    return for_command(options, open_files(options, encoder, {}));
}

Dataset open_dataset(const Options& options, const Encoder& encoder, const World& world, bool reads) {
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
        opened = open_files(options, encoder,
                            {.reader = static_cast<int>(std::count(reading.begin(), reading.begin() + world.rank(), 1)),
                             .readers = static_cast<int>(std::count(reading.begin(), reading.end(), 1)),
                             .exchange = among_readers});
        stop_at_known_fault(options, opened->dataset, encoder);
    } else if (options.seq_len) {
        among_readers("");
    }
    const std::vector<std::string> sizes = among_readers(opened ? Json(opened->ends).dump() : "");
    if (std::count(sizes.begin(), sizes.end(), sizes[0]) != std::ssize(sizes))
        throw InputError("the ranks see different data; give them all the same files");
    const std::vector<int64_t> ends = Json::parse(sizes[0]);
    return for_command(options, opened.value_or(Opened{Dataset(ends.back()), ends}));
}

std::string skipped_line(const Place& place, const std::string& problem) {
    Json line = place.json();
    line["reason"] = problem;
    return json_line(line);
}

}  // namespace titanite
