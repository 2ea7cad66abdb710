#include "commands/train/training_run.h"

#include "commands/setup/attention_plans.h"
#include "commands/setup/choose_layout.h"
#include "commands/setup/choose_tuning.h"
#include "commands/setup/find_gpu.h"
#include "commands/train/resume.h"
#include "commands/train/stop.h"
#include "commands/train/summary.h"
#include "core/log.h"
#include "core/publish.h"
#include "core/text.h"

namespace titanite {
namespace {

// Reads now what will be saved beside the weights, since the folder may be edited or moved during the run.
SaveSource prepare_saving(const Options& options, const ModelSource& source, const LrSchedule& schedule,
                          const World& world) {
    SaveSource saving{{}, source.checkpoint ? source.checkpoint->types() : TensorTypes(), options.save_dtype};
    saving.first = {source.checkpoint.get(), static_cast<uint64_t>(options.seed)};
    if (world.rank() != 0) return saving;
    saving.files = read_model_files(source.folder);
    if (source.encoder.videos()) source.encoder.videos()->save_flags(saving.files);
    if (!options.chat_format.empty()) {
        remember_chat_format(saving.files, options.chat_format);
        log::warning("titanite will remember --chat-format, but other programs go by the saved model's chat template");
    }
    // Adam moves a weight by about lr a step, and near a typical weight bf16's values are 1e-4 or more apart.
    const bool rounds =
        source.checkpoint && options.save_dtype.empty() && source.spec.config.stored_dtype == "bfloat16";
    if (rounds && schedule.peak * static_cast<double>(schedule.steps) < 1e-3) {
        log::warning(
            "saving in bf16, like the input, will round away much of so small an update; pass --save-dtype fp32");
    }
    return saving;
}

}  // namespace

// --- Before the steps

TrainingRun::TrainingRun(Options options, World& world)
    : options_(std::move(options)),
      world_(world),
      folder_(options_, world),
      resumed_(folder_.find_checkpoint()),
      source_(options_ = with_dtype(keeping_dtype(options_, resumed_), world)),
      machine_(options_, world, &source_.spec),
      watch_(options_, machine_, world),
      data_(options_, source_, machine_, world),
      evaluation_(options_, source_, machine_.layout, data_, world),
      schedule_(choose_schedule(options_, source_, data_.dataset.size(), resumed_)),
      saving_(prepare_saving(options_, source_, schedule_, world)),
      manifest_(describe_run(options_, source_, saving_.files, data_, world, resumed_)),
      model_(build_model(options_, source_, machine_.mesh)),
      optimizer_(model_->parameters(),
                 {options_.beta1, *options_.beta2, options_.adam_eps, *options_.weight_decay, options_.grad_clip}),
      checkpoints_(options_, world, machine_.share, folder_, {*model_, optimizer_, data_.loader}, manifest_,
                   saving_.files, resumed_) {
    if (resumed_) data_.loader.set_least_recompute(recompute_of(*resumed_));
    introduce();
    prepare_attention(machine_, source_.spec, options_.batch_size, data_.micro_tokens());
}

void TrainingRun::introduce() const {
    log::note(fmt::format("model: {}, {}, {}", source_.spec.config.type,
                          count_of(model_->parameters().count(), "parameter"),
                          options_.from_scratch() ? "from scratch" : "from " + options_.model));
    if (world_.size() > 1) log::note("layout: " + describe(machine_.layout, source_.spec.config));
    if (const std::string tuning = describe_tuning(source_.spec); !tuning.empty()) log::note("training: " + tuning);
    log::note(fmt::format("run: {} in batches of {} from {}, lr {} ({}, {} of warm-up)",
                          count_of(schedule_.steps, "step"), options_.batch_size,
                          count_of(data_.dataset.size(), "sample"), schedule_.peak, schedule_.shape,
                          count_of(schedule_.warmup_steps, "step")));
    log::note(fmt::format("AdamW: betas {} and {}, weight decay {}, clipping at {}; arithmetic in {}", options_.beta1,
                          *options_.beta2, *options_.weight_decay, options_.grad_clip, options_.dtype));
    if (const DataFeed* held = evaluation_.data()) {
        log::note(fmt::format("evaluation: {}, every {}", count_of(held->dataset.size(), "sample"),
                              count_of(*options_.eval_every, "step")));
        held->report();
    }
}

// The folder is opened so late that bad input leaves none.
void TrainingRun::start() {
    // Only now, with the first batch, are these known.
    const Recompute least = data_.loader.least_recompute();
    if (least != Recompute::none) log::note(fmt::format("recompute: {}", name_of(least)));
    manifest_.free[recompute_line] = options_.recompute = name_of(least);
    data_.warn_if_lowered(options_.micro_tokens);
    options_.micro_tokens = data_.micro_tokens();

    watch_.start_run(first_step(), schedule_.steps);
    folder_.open();
    if (world_.rank() == 0) log_.emplace(options_, first_step() - 1, schedule_.steps);
    if (world_.size() == 1) catch_ctrl_c();  // mpirun does not pass it on
}

// --- Round each step

std::optional<Batch> TrainingRun::next_batch(int64_t step) {
    step_clock_ = {};
    std::optional<Batch> batch = load_batch(step);
    if (step == first_step()) start();
    if (batch) set_recompute(batch->plan.recompute, step);
    if (batch) watch_.before_step(step);
    data_seconds_ = step_clock_.seconds();
    return batch;
}

// config.toml has the most that any step has needed, so that the run can be repeated from it.
void TrainingRun::set_recompute(Recompute recompute, int64_t step) {
    machine_.mesh.set_recompute(recompute);
    if (recompute <= recompute_choices(options_.recompute)[0]) return;
    options_.recompute = name_of(recompute);
    log::note(fmt::format("recompute: {} for step {}, and for any other that needs it", options_.recompute, step));
    if (log_) log_->write_config(options_);
}

// A bad sample far into the data must not cost the steps before it.
std::optional<Batch> TrainingRun::load_batch(int64_t step) {
    try {
        return data_.loader.next();
    } catch (const BadSampleError& error) {
        if (step == first_step()) throw;
        const bool resumable = checkpoints_.save_now(step - 1);
        throw InputError("{}\nThe weights so far are in {}{}", error.what(),
                         save(fmt::format("-after-step-{}", step - 1)),
                         resumable ? ", and --resume goes on from there" : "");
    }
}

StepMetrics TrainingRun::measure(int64_t step, const Batch& batch, const BatchResult& result, double loss, double lr) {
    StepMetrics metrics{.step = step,
                        .loss = loss,
                        .grad_norm = result.norm.value,
                        .lr = lr,
                        .tokens = batch.plan.tokens,
                        .label_tokens = batch.plan.labels,
                        .routers = result.routers};
    metrics.ranks = world_.all_gather_values(measure_rank(result.tokens));
    metrics.seconds = step_clock_.seconds();
    watch_.after_step(step);
    return metrics;
}

RankMetrics TrainingRun::measure_rank(int64_t tokens) {
    RankMetrics mine{
        .tokens = tokens, .data_seconds = data_seconds_, .wait_seconds = machine_.mesh.take_wait_seconds()};
    machine_.layout.role_of(world_.rank()).copy(mine.role.data(), mine.role.size() - 1);
    mine.in_decoder = machine_.mesh.has(Tower::decoder);
    mine.compute_seconds = step_clock_.seconds() - mine.data_seconds - mine.wait_seconds;
    mine.flops = machine_.device->take_product_flops();
    mine.peak_flops = machine_.peak_flops(source_.spec.dtype);
    mine.peak_bytes = machine_.device->arena().peak();
    mine.parameter_bytes = 4 * model_->parameters().kept_elements();
    mine.data_bytes = data_.loader.bytes_read();
    return mine;
}

std::optional<double> TrainingRun::evaluate_if_due(int64_t step) {
    return evaluation_.loss_after(step, data_.loader.is_at_end(), *model_);
}

void TrainingRun::report(const StepMetrics& metrics) {
    if (log_) log_->add(metrics, data_.loader.tally(), evaluation_.tally());
}

// The last step's checkpoint is left to finish().
bool TrainingRun::checkpoint_if_due(int64_t step) { return step < schedule_.steps && checkpoints_.after_step(step); }

// --- After the steps

void TrainingRun::finish(int64_t last_step) {
    checkpoints_.finish(last_step);
    if (log_) log_->finish(data_.loader.tally());
    data_.report();
    const std::string folder = save("");
    log::note(fmt::format("trained in {}; the model is in {}", format_duration(run_clock_.seconds()), folder));
    if (log_) log::note(summarize_run(options_, source_.spec.config.vision.has_value(), source_.encoder.takes_chats()));
    folder_.mark_finished();
    watch_.finish_run(source_.spec.dtype);
}

std::string TrainingRun::save(const std::string& suffix) {
    const fs::path folder = fs::path(options_.out) / ("model" + suffix);
    const Adapter adapter = save_model(*model_, world_, saving_, folder);
    if (options_.lora_rank && world_.rank() == 0) {
        const std::string base = options_.from_scratch()      ? ""
                                 : fs::exists(options_.model) ? manifest_.model_folder
                                                              : options_.model;
        write_whole(folder.parent_path() / ("adapter" + suffix),
                    [&](const fs::path& path) { adapter.write(path, base); });
    }
    world_.barrier();  // or a rank that fails next could end the job while rank 0 is still writing
    return folder;
}

}  // namespace titanite
