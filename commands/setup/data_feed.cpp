#include "commands/setup/data_feed.h"

#include <omp.h>

#include "commands/setup/memory_check.h"
#include "commands/setup/open_data.h"
#include "core/log.h"
#include "core/text.h"
#include "model/micro_batch.h"

namespace titanite {
namespace {

// Up to here a batch's tokens are sent to all ranks with its shapes. Beyond, it costs less to tokenize one's own again.
constexpr int64_t most_sent_tokens = 1 << 19;
constexpr int64_t most_batches_ahead = 32;

// A GPU's rank has its cores free, whatever OMP_NUM_THREADS says. A CPU's keeps to those that it computes on.
int data_threads(const Options& options, const Machine& machine) {
    return machine.device->gpu() != nullptr ? static_cast<int>(options.threads.value_or(machine.share.threads))
                                            : omp_get_max_threads();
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
                             const MemoryLimits& limits, const World& world) {
    const Layout& layout = machine.layout;
    const int rank = world.rank();
    std::vector<int> readers;
    for (int other = 0; other < world.size(); other++) {
        if (layout.reads_data(other)) readers.push_back(other);
    }
    LoaderOptions loader = order_of_samples(options);
    loader.packing = packing_rules(options, layout, machine.device->backend());
    loader.packing.limits = limits;
    loader.threads = data_threads(options, machine);
    // Two samples for each thread, so that none idles while the last image of a batch is decoded.
    const int64_t samples_ahead =
        int64_t{2} * std::ranges::max(world.all_gather_values(loader.threads)) * layout.data_ranks();
    loader.ahead = std::clamp<int64_t>(divide_up(samples_ahead, options.batch_size), 2, most_batches_ahead);
    loader.sent_tokens = readers.size() > 1 ? most_sent_tokens / std::ssize(readers) : 0;
    loader.reader = static_cast<int>(std::find(readers.begin(), readers.end(), rank) - readers.begin());
    loader.readers = static_cast<int>(readers.size());
    loader.needs = [&spec, &layout, rank](const BatchPlan& plan, int micro_batch) {
        return samples_needed(spec.config, layout, rank, plan, micro_batch);
    };
    loader.all_gather = [&world](std::string_view mine) { return world.all_gather(mine); };
    const Imitation imitation{machine.device->backend(), machine.transport};
    loader.excess = [&spec, &layout, rank, limits, imitation,
                     memory = machine.device->arena().capacity()](const Batch& batch) {
        return excess_of(spec, layout, rank, imitation, memory, limits.at(batch.plan.recompute), batch.plan,
                         batch.packs);
    };
    loader.refuse = [&](int64_t step, int64_t excess) { refuse_batch(step, excess, options, spec, machine, world); };
    return loader;
}

LoaderOptions for_one_pass(LoaderOptions loader) {
    loader.batches.reset();
    loader.epochs = 1;
    loader.shuffle_seed.reset();
    loader.need_labels = false;
    loader.excess = nullptr;  // it keeps no activations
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
      limits(agree_on_memory_limits(options, source.spec, machine, world)),
      reader(dataset, source.encoder, limits),
      loader(reader, loader_options(options, source.spec, machine, limits, world)) {
    loader.check_opening_samples();
}

DataFeed::DataFeed(Dataset other, const ModelSource& source, const DataFeed& training)
    : dataset(std::move(other)),
      limits(training.limits),
      reader(dataset, source.encoder, limits),
      loader(reader, for_one_pass(training.loader.options())) {}

int64_t DataFeed::micro_tokens() const {
    const PackingRules& packing = loader.options().packing;
    return std::min(packing.micro_tokens, packing.limits.begin()->second.tokens);
}

void DataFeed::warn_if_lowered(std::optional<int64_t> asked) const {
    if (asked > micro_tokens())
        log::warning(fmt::format("--micro-tokens is lowered to {}, to fit in memory", micro_tokens()));
}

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
