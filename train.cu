// titanite's training loop. Start reading here: docs/tour.md follows one step down from it, and docs/architecture.md is
// the map.
#include "commands/commands.h"
#include "commands/train/training_run.h"
#include "model/step.h"

namespace titanite {
namespace {

// Every rank runs this, on its own samples and its own shard of the parameters. It is the same on a CPU and on a GPU,
// and in every layout.
void take_steps(TrainingRun& run, World& world) {
    int64_t step = run.first_step();  // 1, unless the run is resumed
    for (; const std::optional<Batch> batch = run.next_batch(step); step++) {
        // The plan has the shapes of the whole batch, and the micro-batches are this rank's. In PyTorch:
        //
        //     for micro_batch in micro_batches:
        //         (summed_loss(model(micro_batch)) / plan.labels).backward()
        //     clip_grad_norm_(model.parameters(), grad_clip)
        //     optimizer.step()
        //     optimizer.zero_grad()
        const auto& [plan, micro_batches] = *batch;
        const double lr = run.schedule().at(step);
        const BatchResult result = train_on_batch(run.model(), run.optimizer(), plan, micro_batches, step, lr);
        if (!result.norm.fault.empty()) throw overflow_error(step, result.norm.fault);  // there was no update

        // The loss is the mean over the whole batch, however the ranks have shared it out: see model/loss.h.
        const Figures figures = run.model().loss().figures(sum_over_ranks(result.scores, world));

        StepMetrics metrics = run.measure(step, *batch, result, figures, lr);
        metrics.evaluation = run.evaluate_if_due(step);
        run.report(metrics);

        const bool must_stop = run.checkpoint_if_due(step);  // on a signal, or at --time-limit
        if (must_stop) return;
    }
    run.finish(step - 1);
}

void train(const Settings& settings, World& world) {
    TrainingRun run(settings, world);  // the device, the data, the model and the optimizer
    try {
        take_steps(run, world);
    } catch (const std::exception& error) {
        run.keep_steps_and_fail(error);
    }
}

}  // namespace
}  // namespace titanite

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): run_program's handlers do not return
    return titanite::run_program(argc, argv, titanite::train);
}
