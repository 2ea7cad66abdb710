#include "commands/setup/open_data.h"

#include <omp.h>

#include "core/json.h"
#include "data/loader.h"

namespace titanite {
namespace {

Dataset open_files(const Options& options, const Encoder& encoder, Joining joining) {
    const std::vector<fs::path> paths = list_data_files({options.data.begin(), options.data.end()},
                                                        options.command == Command::eval && !options.eval_split);
    if (!options.seq_len) return {paths, options.media_root};
    joining.seq_len = *options.seq_len;
    joining.encoder = &encoder;
    joining.threads = options.threads.value_or(omp_get_max_threads());
    return {paths, options.media_root, joining};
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
Dataset for_command(const Options& options, const Dataset& all) {
    if (!options.eval_split) return all;
    const Dataset kept = all.holding_out(*options.eval_split);
    return options.command == Command::eval ? kept.held_out() : kept;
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
    std::optional<Dataset> opened;
    if (reads) {
        opened = open_files(options, encoder,
                            {.reader = static_cast<int>(std::count(reading.begin(), reading.begin() + world.rank(), 1)),
                             .readers = static_cast<int>(std::count(reading.begin(), reading.end(), 1)),
                             .exchange = among_readers});
        stop_at_known_fault(options, *opened, encoder);
    } else if (options.seq_len) {
        among_readers("");
    }
    const std::vector<std::string> sizes = among_readers(opened ? std::to_string(opened->size()) : "");
    if (std::count(sizes.begin(), sizes.end(), sizes[0]) != std::ssize(sizes))
        throw InputError("the ranks see different data; give them all the same files");
    return for_command(options, opened.value_or(Dataset(std::stoll(sizes[0]))));
}

std::string skipped_line(const Place& place, const std::string& problem) {
    Json line = place.json();
    line["reason"] = problem;
    return json_line(line);
}

}  // namespace titanite
