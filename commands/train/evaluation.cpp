#include "commands/train/evaluation.h"

#include <cmath>

#include "commands/setup/open_data.h"
#include "core/checksum.h"
#include "core/log.h"

namespace titanite {

Scores sum_over_ranks(const Scores& mine, const World& world) {
    Scores all;
    for (const Scores& scores : world.all_gather_values(mine)) all += scores;
    return all;
}

AllScores score_all(Model& model, DataFeed& data, const ReferenceScores& reference, const World& world,
                    const std::function<void(const BatchPlan&, const BatchResult&)>& each_batch) {
    Scores mine;
    std::string kept;
    int64_t done = 0;
    log::Pace pace;
    while (std::optional<Batch> batch = data.loader.next()) {
        reference.attach(batch->plan);
        const BatchResult result = run_batch(model, batch->plan, batch->micro_batches, /*only_forward=*/true);
        mine += result.scores;
        model.loss().keep(kept, result.labels, batch->micro_batches);
        if (each_batch) each_batch(batch->plan, result);
        done += std::ssize(batch->plan.samples);
        if (pace.is_due()) log::progress(fmt::format("sample {}/{}", done, data.dataset.size()));
    }
    AllScores all{sum_over_ranks(mine, world)};
    all.figures = model.loss().figures(all);
    std::ranges::move(model.loss().figures_of_kept(world.all_gather(kept)), std::back_inserter(all.figures));
    return all;
}

// A folder that has no split to hold out stands for its training files.
static void warn_if_trained_on(const Dataset& held_out, const Dataset& training) {
    if (!held_out.is_open()) return;
    const std::vector<fs::path> trained = training.paths();
    for (const fs::path& path : held_out.paths()) {
        if (std::ranges::count(trained, path) == 0) continue;
        return log::warning(fmt::format(
            "--eval-data: {} is trained on too; to hold samples out, pass --eval-split instead", path.string()));
    }
}

Evaluation::Evaluation(const EvaluationSettings& settings, DataSettings data, const ModelSource& source,
                       const DataFeed& training, int64_t steps)
    : every_(settings.every.value_or(divide_up(steps, 10))),
      source_(source),
      training_(training),
      world_(training.memory.world) {
    if (data.eval_split) {
        data_.emplace(training.dataset.held_out(), source, training);
    } else if (!settings.files.empty()) {
        data.files = settings.files;
        const bool reads = training.memory.machine.layout.reads_data(world_.rank());
        data_.emplace(open_dataset(data, DataUse::scoring, source.encoder, world_, reads), source, training);
        warn_if_trained_on(data_->dataset, training.dataset);
    }
    if (!data_) return;
    while (const std::optional<Batch> batch = data_->loader.next()) {
        for (const SampleShape& sample : batch->plan.samples)
            checksum_ = crc32c(fmt::format("{} {},", sample.tokens, sample.labels), checksum_);
    }
    if (!source.encoder.options().features)  // which have no text to show
        samples_.emplace(data_->reader, data_->loader.tally(), source.encoder, world_);
}

EvaluationResult Evaluation::after(int64_t step, bool is_last, Model& model, const ReferenceScores& reference) {
    if (!data_ || (step % every_ != 0 && !is_last)) return {};
    EvaluationResult result{.checksum = checksum_};
    try {
        data_->loader.rewind();
        const AllScores scores = score_all(model, *data_, reference, world_, [&](const auto& plan, const auto& batch) {
            if (samples_) samples_->note(plan, batch);
        });
        result.figures = scores.figures;
        if (!std::isfinite(scores.mean_loss()))
            log::warning(fmt::format("step {}: the eval loss is not finite; try a lower --lr", step));
    } catch (const InputError& error) {  // a file has changed, which is no reason to lose the run
        log::warning(fmt::format("step {} has no eval loss: {}", step, error.what()));
        data_.emplace(Dataset(data_->dataset), source_, training_);  // it may be back by the next time
    }
    if (samples_) result.samples = samples_->take_html();
    return result;
}

}  // namespace titanite
