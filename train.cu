// titanite's entry point and its training loop. Start reading here; docs/architecture.md is the map.
#include <malloc.h>

#include <cstdio>
#include <numeric>

#include "commands/command_line.h"
#include "commands/commands.h"
#include "commands/setup/choose_layout.h"
#include "commands/setup/choose_tuning.h"
#include "commands/setup/data_feed.h"
#include "commands/setup/memory_check.h"
#include "commands/train/checkpoints.h"
#include "commands/train/evaluation.h"
#include "commands/train/resume.h"
#include "commands/train/run_log.h"
#include "commands/train/step_watch.h"
#include "commands/train/stop.h"
#include "commands/train/summary.h"
#include "core/log.h"
#include "core/publish.h"
#include "core/text.h"
#include "model/save.h"
#include "model/step.h"
#include "parallel/optimizer.h"
#include "parallel/watchdog.h"

namespace titanite {
namespace {

// Every rank runs all of this, on its own samples and its own shard of the parameters.
class Trainer {
public:
    Trainer(Options options, World& world)
        : options_(std::move(options)),
          world_(world),
          folder_(options_, world),
          source_(options_),
          machine_(options_, world, &source_.spec),
          watch_(options_, machine_, world),
          data_(options_, source_, machine_, world),
          evaluation_(options_, source_, machine_.layout, data_, world),
          resumed_(folder_.find_checkpoint()),
          schedule_(choose_schedule(options_, source_, data_.dataset.size(), resumed_)),
          saving_(prepare_saving(options_, source_, schedule_, world)),
          manifest_(describe_run(options_, source_, saving_.files, data_, world, resumed_)),
          model_(build_model(options_, source_, machine_.mesh)),
          optimizer_(model_->parameters(),
                     {options_.beta1, *options_.beta2, options_.adam_eps, *options_.weight_decay, options_.grad_clip}),
          checkpoints_(options_, world, machine_.share, folder_, {*model_, optimizer_, data_.loader}, manifest_,
                       saving_.files, resumed_) {
        options_.micro_tokens = data_.loader.options().micro_tokens;  // for config.toml
    }

    void train() {
        introduce();
        const Stopwatch run_clock;
        int64_t step = first_step();
        for (;; step++) {
            const Stopwatch clock;
            const std::optional<Batch> batch = next_batch(step);
            if (step == first_step()) start_run(batch);
            if (!batch) break;
            watch_.before_step(step);
            StepMetrics metrics = take_step(step, *batch, clock);
            watch_.after_step(step);
            metrics.eval_loss = evaluation_.loss_after(step, data_.loader.is_at_end(), *model_);
            if (log_) log_->add(metrics, data_.loader.tally(), evaluation_.tally());
            if (step < schedule_.steps && checkpoints_.after_step(step)) return;  // it was asked to stop
        }
        checkpoints_.finish(step - 1);
        if (log_) log_->finish(data_.loader.tally());
        data_.report();
        log::note(fmt::format("trained in {}; the model is in {}", format_duration(run_clock.seconds()), save("")));
        if (log_)
            log::note(summarize_run(options_, source_.spec.config.vision.has_value(), source_.encoder.takes_chats()));
        folder_.mark_finished();
        watch_.finish_run(source_.spec.dtype);
    }

private:
    StepMetrics take_step(int64_t step, const Batch& batch, const Stopwatch& clock) {
        const double data_seconds = clock.seconds();

        // Forward and backward leave each rank its shard of the gradient of the whole batch's mean loss, and it updates
        // that shard of the weights.
        const double lr = schedule_.at(step);
        const BatchResult result = train_on_batch(*model_, optimizer_, batch.plan, batch.packs, step, lr);
        if (!result.norm.fault.empty()) {
            throw RunError("step {}: the {} is not finite, so the run stops before the update. {}", step,
                           result.norm.fault, step == 1 ? "Check the model's weights" : "Try a lower --lr");
        }

        const std::vector<double> sums = world_.all_gather_values(result.scores.loss);
        const double loss = std::accumulate(sums.begin(), sums.end(), 0.0) / static_cast<double>(batch.plan.labels);
        std::vector<RankMetrics> ranks = world_.all_gather_values(measure(result.tokens, data_seconds, clock));
        return {step,
                loss,
                result.norm.value,
                lr,
                batch.plan.tokens,
                batch.plan.labels,
                clock.seconds(),
                std::move(ranks),
                result.routers};
    }

    RankMetrics measure(int64_t tokens, double data_seconds, const Stopwatch& clock) {
        RankMetrics mine{
            .tokens = tokens, .data_seconds = data_seconds, .wait_seconds = machine_.mesh.take_wait_seconds()};
        machine_.layout.role_of(world_.rank()).copy(mine.role.data(), mine.role.size() - 1);
        mine.in_decoder = machine_.mesh.has(Tower::decoder);
        mine.compute_seconds = clock.seconds() - mine.data_seconds - mine.wait_seconds;
        mine.flops = machine_.device->take_product_flops();
        mine.peak_flops = machine_.peak_flops(source_.spec.dtype);
        mine.peak_bytes = machine_.device->arena().peak();
        mine.parameter_bytes = 4 * model_->parameters().kept_elements();
        mine.data_bytes = data_.loader.bytes_read();
        return mine;
    }

    // A bad sample far into the data must not cost the steps before it.
    std::optional<Batch> next_batch(int64_t step) {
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

    int64_t first_step() const { return resumed_ ? resumed_->step + 1 : 1; }

    // The folder is opened so late that bad input leaves none.
    void start_run(const std::optional<Batch>& first) {
        if (first) check_batch_fits(options_, source_.spec, machine_, world_, *first);
        watch_.start_run(first_step(), schedule_.steps);
        folder_.open();
        if (world_.rank() == 0) log_.emplace(options_, first_step() - 1, schedule_.steps);
        if (world_.size() == 1) catch_ctrl_c();  // mpirun does not pass it on
    }

    std::string save(const std::string& suffix) {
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

    void introduce() const {
        log::note(fmt::format("model: {}, {}, {}", source_.spec.config.type,
                              count_of(model_->parameters().count(), "parameter"),
                              options_.from_scratch() ? "from scratch" : "from " + options_.model));
        if (world_.size() > 1) log::note("layout: " + describe(machine_.layout, source_.spec.config));
        if (const std::string tuning = describe_tuning(source_.spec); !tuning.empty()) log::note("training: " + tuning);
        log::note(fmt::format("run: {} in batches of {} from {}, lr {} ({}, {} of warm-up)",
                              count_of(schedule_.steps, "step"), options_.batch_size,
                              count_of(data_.dataset.size(), "sample"), schedule_.peak, schedule_.shape,
                              count_of(schedule_.warmup_steps, "step")));
        log::note(fmt::format("AdamW: betas {} and {}, weight decay {}, clipping at {}; arithmetic in {}",
                              options_.beta1, *options_.beta2, *options_.weight_decay, options_.grad_clip,
                              options_.dtype));
        if (const DataFeed* held = evaluation_.data()) {
            log::note(fmt::format("evaluation: {}, every {}", count_of(held->dataset.size(), "sample"),
                                  count_of(*options_.eval_every, "step")));
            held->report();
        }
    }

    Options options_;
    World& world_;
    RunFolder folder_;
    ModelSource source_;
    Machine machine_;
    StepWatch watch_;
    DataFeed data_;
    Evaluation evaluation_;
    std::optional<Manifest> resumed_;
    LrSchedule schedule_;
    SaveSource saving_;
    Manifest manifest_;
    std::unique_ptr<Model> model_;
    Optimizer optimizer_;
    Checkpoints checkpoints_;
    std::optional<RunLog> log_;
};

void run(const CommandLine& line, World& world) {
    const Options& options = line.options;
    const bool first = world.rank() == 0;
    if (!line.answer.empty()) {
        if (first) fmt::print("{}", line.answer);
        return;
    }
    const Watchdog watchdog(world, options.timeout);
    switch (options.command) {
        case Command::train:
            return run_in_folder(options.out, [&] { Trainer(options, world).train(); });
        case Command::eval:
            return run_eval(options, world);
        case Command::generate:
            return run_generate(options, world);
        case Command::check:
            return run_check(options, world);
        case Command::microbench:
            return run_microbench(options, world);
        case Command::inspect:
            return first ? run_inspect(options) : void();
        case Command::prepare:
            return first ? run_prepare(options) : void();
        case Command::export_model:
            return first ? run_export(options) : void();
        case Command::plan:
            return run_plan(options, world);
        case Command::new_model:
            return first ? run_new(options) : void();
    }
}

}  // namespace
}  // namespace titanite

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the handlers do not return
    using namespace titanite;
    // Each image's pixels, and oneDNN's packing buffers in each call, come from malloc. These keep the heap from
    // handing them back to the system in between, to be faulted in again.
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
    catch_stop_signal();
    World world;
    try {
        run(parse_command_line(argc, argv), world);
        if (std::fflush(stdout) != 0) throw RunError("cannot write to standard output");
    } catch (const InputError& error) {
        world.fail(2, error.what());
    } catch (const std::exception& error) {
        world.fail(1, error.what());
    }
    return 0;
}
