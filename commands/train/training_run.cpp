#include "commands/train/training_run.h"

#include "commands/setup/attention_plans.h"
#include "commands/setup/choose_layout.h"
#include "commands/setup/choose_tuning.h"
#include "commands/setup/find_gpu.h"
#include "commands/setup/training_defaults.h"
#include "commands/train/report/summary.h"
#include "commands/train/resume.h"
#include "commands/train/room.h"
#include "commands/train/stop.h"
#include "core/log.h"
#include "core/text.h"

namespace titanite {

SharedError overflow_error(int64_t step, const std::string& fault) {
    return {1, fmt::format("step {}: the {} is not finite, so the run stops before the update. {}", step, fault,
                           step == 1 ? "Check the model's weights"
                                     : "If the loss was rising, go back to an earlier checkpoint with a lower --lr")};
}

// --- Before the steps

static RunFiles files_of(const ModelSettings& model, const DataSettings& data, const EvaluationSettings& evaluation) {
    std::vector<fs::path> inputs{model.tuning.adapter, model.encoding.chat_template};
    for (const auto* paths : {&data.media_roots, &data.files, &evaluation.files})
        inputs.insert(inputs.end(), paths->begin(), paths->end());
    return {model.name, inputs, model.tuning.has_lora(), data.skip_bad_samples};
}

TrainingRun::TrainingRun(const Settings& settings, World& world)
    : asked_(settings),
      world_(world),
      folder_(settings.run, files_of(settings.model, settings.data, settings.evaluation), world),
      resumed_(folder_.find_checkpoint()),
      source_(choose_dtype(), Command::train, resumed_ ? resumed_->folder : fs::path()),
      machine_(settings.machine, settings.layout, world, source_.spec),
      watch_(settings.watch, machine_, world),
      data_(settings, source_, machine_, world),
      schedule_(choose_length()),
      evaluation_(settings.evaluation, settings.data, source_, data_, schedule_.steps),
      optimizer_options_(
          choose_optimizer(settings.optimizer, source_.spec.tuning.optimizer, settings.model.from_scratch)),
      chosen_(with_choices()),
      saver_(settings.run, source_, settings.seed, resumed_, folder_, world),
      seen_(data_.dataset, data_.loader.options().shuffle_seed, world),
      manifest_(describe_run(chosen_, source_, data_, seen_, world, resumed_)),
      model_(build_model(source_, machine_.mesh, settings.seed)),
      optimizer_(model_->parameters(), optimizer_options_),
      reference_(score_reference()),
      checkpoints_(settings.run, world, machine_.share, folder_, {*model_, optimizer_, data_.loader, seen_}, manifest_,
                   saver_.files(), resumed_) {
    if (resumed_) data_.loader.set_least_recompute(recompute_of(*resumed_));
    introduce();
}

ModelSettings TrainingRun::choose_dtype() const {
    ModelSettings model = asked_.model;
    if (!model.dtype && resumed_) model.dtype = dtype_of(*resumed_);
    if (!model.dtype) model.dtype = usual_dtype(asked_.machine, Command::train, world_);
    return model;
}

LrSchedule TrainingRun::choose_length() const {
    const int64_t samples = data_.dataset.size();
    const LrSchedule schedule =
        choose_schedule(asked_.schedule, asked_.model, source_.spec.config.decoder.width, samples, asked_.batch.size);
    return resumed_ ? resume_schedule(schedule, asked_.schedule, *resumed_, samples, asked_.batch.size) : schedule;
}

Settings TrainingRun::with_choices() const {
    Settings chosen = asked_;
    chosen.model.dtype = source_.spec.dtype;
    if (!asked_.schedule.steps) chosen.schedule.epochs = asked_.schedule.epochs.value_or(1);
    chosen.schedule.lr = schedule_.peak;
    chosen.schedule.warmup_steps = schedule_.warmup_steps;
    chosen.model.optimizer = optimizer_options_.kind;
    note_optimizer(optimizer_options_, chosen.optimizer);
    if (asked_.evaluates()) chosen.evaluation.every = evaluation_.every();
    return chosen;
}

// A run that is asked to stop meanwhile has its first batch's scores, and so takes that step and saves as usual.
ReferenceScores TrainingRun::score_reference() {
    ReferenceScores scores(world_);
    if (!source_.spec.loss.takes_pairs()) return scores;
    saver_.check_room();
    folder_.open();
    scores.keep_in(asked_.run.out, manifest_);
    if (const DataFeed* held = evaluation_.data()) scores.score(*model_, held->reader, held->loader);
    scores.score(*model_, data_.reader, data_.loader, resumed_ ? &*resumed_ : nullptr,
                 [&] { return is_asked_to_stop(asked_.run.time_limit); });
    return scores;
}

void TrainingRun::introduce() const {
    log::note(fmt::format("model: {}, {}, {}", source_.spec.config.type,
                          count_of(model_->parameters().count(), "parameter"),
                          asked_.model.from_scratch ? "from scratch" : "from " + asked_.model.name));
    if (world_.size() > 1) log::note("layout: " + describe(machine_.layout, source_.spec.config));
    if (const std::string parts = model_->network().describe(); !parts.empty()) log::note(parts);
    if (const std::string tuning = describe_tuning(source_.spec); !tuning.empty()) log::note("training: " + tuning);
    log::note(fmt::format("run: {} in batches of {} from {}, lr {} ({}, {} of warm-up)",
                          count_of(schedule_.steps, "step"), asked_.batch.size,
                          count_of(data_.dataset.size(), "sample"), schedule_.peak, name_of(schedule_.shape),
                          count_of(schedule_.warmup_steps, "step")));
    log::note(fmt::format("{}; arithmetic in {}", describe(optimizer_options_), name_of(source_.spec.dtype)));
    if (asked_.optimizer.muon_momentum && optimizer_options_.kind != OptimizerKind::muon)
        log::warning("--muon-momentum has no effect without --optimizer muon");
    if (asked_.optimizer.adagrad_eps && optimizer_options_.kind != OptimizerKind::adagrad &&
        !machine_.layout.with_tables)
        log::warning("--adagrad-eps has no effect without --optimizer adagrad");
    if (source_.spec.loss.takes_pairs())
        log::note(fmt::format("loss: DPO with beta {}, against the starting model", source_.spec.loss.dpo_beta));
    if (const DataFeed* held = evaluation_.data()) {
        log::note(fmt::format("evaluation: {}, every {}", count_of(held->dataset.size(), "sample"),
                              count_of(evaluation_.every(), "step")));
        held->report();
    }
}

// The folder is opened so late that bad input leaves none.
void TrainingRun::start() {
    // Only now, with the first batch, are these known.
    const Recompute least = data_.loader.least_recompute();
    if (least != Recompute::none) log::note(fmt::format("recompute: {}", name_of(least)));
    manifest_.free[recompute_line] = name_of(least);
    chosen_.layout.recompute = least;
    data_.warn_if_lowered(asked_.batch.micro_tokens);
    chosen_.batch.micro_tokens = data_.micro_tokens();

    saver_.check_room();
    prepare_attention(machine_, source_.spec, asked_.batch.size, data_.micro_tokens());
    watch_.start_run(first_step(), schedule_.steps);
    catch_ending_signals();
    folder_.open();
    const EvaluationResult initial = resumed_ ? EvaluationResult() : evaluation_.after(0, false, *model_, reference_);
    if (world_.rank() != 0) return;
    log_.emplace(asked_.run.out, first_step() - 1, schedule_.steps, source_.spec.balance_weight > 0,
                 asked_.data.skip_bad_samples);
    log_->write_config(chosen_);
    log_->add_initial(initial);
}

// --- Round each step

std::optional<Batch> TrainingRun::next_batch(int64_t step) {
    const Stopwatch waiting;
    std::optional<Batch> batch = load_batch();
    data_seconds_ = waiting.seconds();
    if (step == first_step()) start();
    // Scoring, by the reference or for an evaluation, is no part of a step.
    step_clock_ = {};
    machine_.device->take_matmul_flops();
    machine_.mesh.take_wait_seconds();
    if (batch) set_recompute(batch->plan.recompute, step);
    if (batch) watch_.before_step(step);
    return batch;
}

// config.toml has the most that any step has needed, so that the run can be repeated from it.
void TrainingRun::set_recompute(Recompute recompute, int64_t step) {
    machine_.mesh.set_recompute(recompute);
    if (recompute <= chosen_.layout.recompute) return;
    chosen_.layout.recompute = recompute;
    log::note(fmt::format("recompute: {} for step {}, and for any other that needs it", name_of(recompute), step));
    if (log_) log_->write_config(chosen_);
}

// The ranks agree on what is wrong with the data.
std::optional<Batch> TrainingRun::load_batch() {
    try {
        std::optional<Batch> batch = data_.loader.next();
        if (batch) reference_.attach(batch->plan);
        Network& network = model_->network();
        if (const Batch* next = batch && network.looks_ahead() ? data_.loader.peek() : nullptr)
            network.expect(next->plan, next->micro_batches);
        return batch;
    } catch (const InputError& error) {
        throw SharedError(2, error.what());
    }
}

StepMetrics TrainingRun::measure(int64_t step, const Batch& batch, const BatchResult& result, const Figures& figures,
                                 double lr) {
    checkpoints_.note_step(step);
    saver_.note_batch(batch.plan);
    StepMetrics metrics{.step = step,
                        .figures = figures,
                        .grad_norm = result.norm.value,
                        .lr = lr,
                        .tokens = batch.plan.tokens,
                        .label_tokens = batch.plan.labels,
                        .routers = result.routers};
    metrics.ranks = world_.all_gather_values(measure_rank(result.tokens));
    metrics.seconds = data_seconds_ + step_clock_.seconds();
    watch_.after_step(step);
    return metrics;
}

RankMetrics TrainingRun::measure_rank(int64_t tokens) {
    RankMetrics mine{
        .tokens = tokens, .data_seconds = data_seconds_, .wait_seconds = machine_.mesh.take_wait_seconds()};
    machine_.layout.role_of(world_.rank()).copy(mine.role.data(), mine.role.size() - 1);
    mine.in_decoder = machine_.mesh.has(Tower::decoder);
    mine.compute_seconds = step_clock_.seconds() - mine.wait_seconds;
    mine.flops = machine_.device->take_matmul_flops();
    mine.peak_flops = machine_.peak_flops(source_.spec.dtype);
    mine.peak_bytes = machine_.device->arena().peak();
    mine.parameter_bytes = 4 * model_->parameters().kept_elements();
    mine.data_bytes = data_.loader.bytes_read();
    return mine;
}

EvaluationResult TrainingRun::evaluate_if_due(int64_t step) {
    return evaluation_.after(step, data_.loader.is_at_end(), *model_, reference_);
}

void TrainingRun::report(const StepMetrics& metrics) {
    if (const Figures& held_out = metrics.evaluation.figures; !held_out.empty())
        checkpoints_.note_eval_loss(held_out[0].second, metrics.evaluation.checksum);
    if (log_) log_->add(metrics, data_.loader.tally(), evaluation_.tally());
}

// The last step's checkpoint is left to finish().
bool TrainingRun::checkpoint_if_due(int64_t step) { return step < schedule_.steps && checkpoints_.after_step(); }

// --- After the steps

void TrainingRun::finish(int64_t last_step) {
    is_finishing_ = true;
    checkpoints_.note_step(last_step);
    if (log_) log_->finish(data_.loader.tally());
    data_.report();
    const ModelSaver::Trained trained = saver_.measure(*model_);
    manifest_.needs_fp32 = trained.needs_fp32;
    checkpoints_.finish();
    fs::path folder;
    save_when_there_is_room(world_, checkpoints_.unsaved_seconds(),
                            [&] { folder = saver_.save(*model_, trained, ""); });
    if (log_) log_->mark_finished();
    log::note(fmt::format("trained in {}; the model is in {}", format_duration(run_clock_.seconds()), folder.string()));
    if (log_) log::note(summarize_run(asked_.run.out, asked_.model.tuning.has_lora(), source_.way_to_try()));
    folder_.mark_finished();
    watch_.finish_run(source_.spec.dtype);
}

// --- After an error

// A rank that fails alone leaves the others waiting in a collective. A lone process can save after any error, unless
// that came in the middle of an update.
void TrainingRun::keep_steps_and_fail(const std::exception& error) {
    const bool is_shared = dynamic_cast<const SharedError*>(&error) != nullptr;
    const bool can_save = is_shared || (world_.size() == 1 && optimizer_.latest_step() <= checkpoints_.step());
    std::string text = error.what();
    if (can_save && checkpoints_.step() >= first_step()) text += keep_steps(error);
    const std::vector<int64_t> steps = checkpoint_steps(asked_.run.out);
    if (!steps.empty() && checkpoints_.step() > 0) {
        text += fmt::format("\n{}; --resume goes on from {}",
                            steps[0] == checkpoints_.step() ? "No step is lost" : "Earlier checkpoints are intact",
                            checkpoint_path(asked_.run.out, steps[0]).string());
    }
    throw SharedError(exit_status_for(error), text);
}

// The weights alone take a third of a checkpoint's room, or less. After bad data they are saved in any case, since the
// user may be content with them.
std::string TrainingRun::keep_steps(const std::exception& error) {
    std::string told;
    const auto attempt = [&](const std::function<void()>& save) {
        try {
            save();
            return true;
        } catch (const std::exception& failure) {
            if (told.empty() && std::string_view(failure.what()) != error.what())
                told = fmt::format("\n{}", failure.what());
            return false;
        }
    };
    const bool has_checkpoint = folder_.is_shared() && attempt([&] { checkpoints_.rescue(); });
    if (!is_finishing_ && (!has_checkpoint || exit_status_for(error) == 2)) {
        attempt([&] {
            const std::string suffix = fmt::format("-after-step-{}", checkpoints_.step());
            told += "\nThe weights so far are in " + saver_.save(*model_, saver_.measure(*model_), suffix).string();
        });
    }
    if (log_) log_->flush();
    return told;
}

}  // namespace titanite
