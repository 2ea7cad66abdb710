#include "commands/setup/data_feed.h"

#include <omp.h>

#include "commands/plan/layout_search.h"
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
int data_threads(const Machine& machine) {
    return machine.device->gpu() != nullptr ? machine.data_threads : omp_get_max_threads();
}

// All that decides which samples a step has.
LoaderOptions order_of_samples(const Settings& settings) {
    const ScheduleSettings& length = settings.schedule;
    const bool shuffles = trains(settings.command) && !settings.batch.no_shuffle;
    return {.batch_size = settings.batch.size,
            .batches = length.steps,
            .epochs = length.steps ? std::nullopt : std::optional(length.epochs.value_or(1)),
            .shuffle_seed = shuffles ? std::optional<uint64_t>(settings.seed) : std::nullopt,
            .skip_bad_samples = settings.data.skip_bad_samples,
            .need_labels = trains(settings.command)};
}

LoaderOptions loader_options(LoaderOptions loader, const BatchSettings& batches, const MemoryGuard& guard,
                             const MemoryLimits& limits) {
    const ModelSpec& spec = guard.spec;
    const Machine& machine = guard.machine;
    const World& world = guard.world;
    const Layout& layout = machine.layout;
    const int rank = world.rank();
    std::vector<int> readers;
    for (int other = 0; other < world.size(); other++) {
        if (layout.reads_data(other)) readers.push_back(other);
    }
    loader.packing = packing_rules(batches, layout, machine.device->backend());
    loader.packing.limits = limits;
    loader.threads = data_threads(machine);
    // Two samples for each thread, so that none idles while the last image of a batch is decoded.
    const int64_t samples_ahead =
        int64_t{2} * std::ranges::max(world.all_gather_values(loader.threads)) * layout.data_ranks();
    loader.ahead = std::clamp<int64_t>(divide_up(samples_ahead, batches.size), 2, most_batches_ahead);
    loader.sent_tokens = readers.size() > 1 ? most_sent_tokens / std::ssize(readers) : 0;
    loader.reader = static_cast<int>(std::find(readers.begin(), readers.end(), rank) - readers.begin());
    loader.readers = static_cast<int>(readers.size());
    loader.needs = [&spec, &layout, rank](const BatchPlan& plan, int number) {
        return samples_needed(spec.config, layout, rank, plan, number);
    };
    loader.all_gather = [&world](std::string_view mine) { return world.all_gather(mine); };
    const Imitation imitation{machine.device->backend(), machine.transport};
    loader.excess = [&spec, &layout, rank, limits, imitation,
                     memory = machine.device->arena().capacity()](const Batch& batch) {
        return excess_of(spec, layout, rank, imitation, memory, limits.at(batch.plan.recompute), batch.plan,
                         batch.micro_batches);
    };
    loader.refuse = [&guard](int64_t step, int64_t excess) { guard.refuse_batch(step, excess); };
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

Batch read_batch(const Settings& settings, ModelFolder& model, int64_t step) {
    const Encoder encoder = model.make_encoder(settings.model.encoding);
    const Dataset dataset = open_dataset(settings.data, encoder);
    model.adapt_to(dataset, settings.batch.size);
    const SampleReader reader(dataset, encoder, {});
    LoaderOptions alone = order_of_samples(settings);
    alone.needs = [](const BatchPlan& plan, int number) {
        std::vector<std::pair<int, SampleParts>> list;
        for (const int sample : plan.micro_batches[0][number].samples) {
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

DataFeed::DataFeed(const Settings& settings, ModelSource& source, const Machine& machine, const World& world)
    : dataset(open_dataset(settings.data, trains(settings.command) ? DataUse::training : DataUse::scoring,
                           source.encoder, world, machine.layout.reads_data(world.rank()))),
      memory{source.adapt_to(dataset, settings.batch.size), machine, world,
             [&settings, &source, &machine] { return what_would_fit(settings, source.spec.dtype, machine); }},
      limits(memory.agree_on_limits(settings.layout.recompute, settings.batch)),
      reader(dataset, source.encoder, limits),
      loader(reader, loader_options(order_of_samples(settings), settings.batch, memory, limits)) {
    loader.check_opening_samples();
}

DataFeed::DataFeed(Dataset other, const ModelSource& source, const DataFeed& training)
    : dataset(std::move(other)),
      memory(training.memory),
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
