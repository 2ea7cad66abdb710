#include "commands/setup/data_feed.h"

#include "commands/setup/memory_check.h"
#include "commands/setup/open_data.h"
#include "core/log.h"
#include "core/text.h"
#include "model/micro_batch.h"

namespace titanite {
namespace {

int64_t choose_micro_tokens(const Options& options, const Machine& machine, const MemoryLimit& limit) {
    const int64_t wanted = wanted_micro_tokens(options, machine.layout, machine.device->backend());
    const int64_t fitting = fitting_micro_tokens(limit);
    if (wanted > fitting && options.micro_tokens)
        log::warning(fmt::format("--micro-tokens is lowered to {}, to fit in memory", fitting));
    return std::min(wanted, fitting);
}

// All that decides which samples a step has.
LoaderOptions order_of_samples(const Options& options) {
    const bool training = options.trains();
    return {.batch_size = options.batch_size,
            .batches = options.steps,
            .epochs = options.steps ? std::nullopt : std::optional(options.epochs.value_or(1)),
            .shuffle_seed = training && !options.no_shuffle ? std::optional<uint64_t>(options.seed) : std::nullopt,
            .skip_bad_samples = options.bad_samples == "skip",
            .need_labels = training};
}

LoaderOptions loader_options(const Options& options, const ModelSpec& spec, const Machine& machine,
                             const MemoryLimit& limit, const World& world) {
    const Layout& layout = machine.layout;
    const int rank = world.rank();
    std::vector<int> readers;
    for (int other = 0; other < world.size(); other++) {
        if (layout.reads_data(other)) readers.push_back(other);
    }
    LoaderOptions loader = order_of_samples(options);
    loader.micro_tokens = choose_micro_tokens(options, machine, limit);
    loader.data_ranks = layout.data_ranks();
    loader.least_rounds = least_micro_batches(layout);
    loader.reader = static_cast<int>(std::find(readers.begin(), readers.end(), rank) - readers.begin());
    loader.readers = static_cast<int>(readers.size());
    loader.needs = [&spec, &layout, rank](const BatchPlan& plan, int micro_batch) {
        return samples_needed(spec.config, layout, rank, plan, micro_batch);
    };
    loader.all_gather = [&world](std::string_view mine) { return world.all_gather(mine); };
    return loader;
}

LoaderOptions for_one_pass(LoaderOptions loader) {
    loader.batches.reset();
    loader.epochs = 1;
    loader.shuffle_seed.reset();
    loader.need_labels = false;
    return loader;
}

}  // namespace

Batch read_batch(const Options& options, const ModelFolder& model, int64_t step) {
    const Encoder encoder = model.make_encoder(options);
    const Dataset dataset = open_dataset(options, encoder);
    const SampleReader reader(dataset, encoder, {});
    LoaderOptions alone = order_of_samples(options);
    alone.needs = [](const BatchPlan& plan, int micro_batch) {
        std::vector<std::pair<int, SampleParts>> list;
        for (const int sample : plan.packs[0][micro_batch].samples) {
            SampleParts& parts = list.emplace_back(sample, SampleParts()).second;
            for (int64_t image = 0; image < std::ssize(plan.samples[sample].images); image++)
                parts.skipped_images.insert(image);
        }
        return list;
    };
    alone.all_gather = [](std::string_view mine) { return std::vector{std::string(mine)}; };
    Loader loader(reader, std::move(alone));
    for (int64_t taken = 0;; taken++) {
        std::optional<Batch> batch = loader.next();
        if (!batch) throw InputError("--graph-step {} is beyond the run's {}", step, count_of(taken, "step"));
        if (taken + 1 == step) return std::move(*batch);
    }
}

DataFeed::DataFeed(const Options& options, const ModelSource& source, const Machine& machine, const World& world)
    : dataset(open_dataset(options, source.encoder, world, machine.layout.reads_data(world.rank()))),
      limit(agree_on_memory_limit(options, source.spec, machine, world)),
      reader(dataset, source.encoder, limit),
      loader(reader, loader_options(options, source.spec, machine, limit, world)) {
    loader.check_opening_samples();
}

DataFeed::DataFeed(Dataset other, const ModelSource& source, const DataFeed& training)
    : dataset(std::move(other)),
      limit(training.limit),
      reader(dataset, source.encoder, limit),
      loader(reader, for_one_pass(training.loader.options())) {}

void DataFeed::report() const {
    const DataTally& tally = loader.tally();
    if (tally.cut > 0) log::warning(fmt::format("--max-tokens cut {}", count_of(tally.cut, "sample")));
    if (!tally.skipped.empty())
        log::warning(fmt::format("skipped {}", count_of(std::ssize(tally.skipped), "bad sample")));
    if (tally.unlabelled > 0)
        log::warning(fmt::format("{} had no supervised token", count_of(tally.unlabelled, "sample")));
    if (tally.unlabelled_batches > 0) {
        log::warning(fmt::format("batches left out for having no supervised token: {}", tally.unlabelled_batches));
    }
}

}  // namespace titanite
