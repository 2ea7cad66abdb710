// All that a run of `train` is made of, and what it does before, between and after the steps that train.cu takes.
#pragma once

#include "commands/train/checkpoints.h"
#include "commands/train/evaluation.h"
#include "commands/train/model_saver.h"
#include "commands/train/report/run_log.h"
#include "commands/train/step_watch.h"
#include "parallel/optim/lr_schedule.h"

namespace titanite {

// `fault` is GradientNorm's.
SharedError overflow_error(int64_t step, const std::string& fault);

// Every rank makes one, and makes the same calls.
class TrainingRun {
public:
    // Opens the device and the data, builds the model and, with --resume, loads the newest checkpoint.
    TrainingRun(const Settings& settings, World& world);

    Model& model() { return *model_; }
    Optimizer& optimizer() { return optimizer_; }
    const LrSchedule& schedule() const { return schedule_; }
    int64_t first_step() const { return resumed_ ? resumed_->step + 1 : 1; }

    // A step makes these calls, in this order. There is no batch after the last step.
    std::optional<Batch> next_batch(int64_t step);
    StepMetrics measure(int64_t step, const Batch& batch, const BatchResult& result, const Figures& figures, double lr);
    EvaluationResult evaluate_if_due(int64_t step);
    void report(const StepMetrics& metrics);
    [[nodiscard]] bool checkpoint_if_due(int64_t step);  // true if the run was asked to stop, and has saved

    // Saves the model, and sums up the run.
    void finish(int64_t last_step);

    // For an error from any of these calls, or from a step. It saves the steps that were finished, if the ranks can
    // still work together, and throws the error with what there is to go on from.
    [[noreturn]] void keep_steps_and_fail(const std::exception& error);

private:
    ModelSettings choose_dtype() const;
    LrSchedule choose_length() const;
    Settings with_choices() const;
    ReferenceScores score_reference();
    void introduce() const;
    void start();
    void set_recompute(Recompute recompute, int64_t step);
    std::optional<Batch> load_batch();
    RankMetrics measure_rank(int64_t tokens);
    std::string keep_steps(const std::exception& error);  // returns what to tell the user

    // In the order of setting up.
    const Settings& asked_;
    World& world_;
    RunFolder folder_;
    std::optional<Manifest> resumed_;
    ModelSource source_;
    Machine machine_;
    StepWatch watch_;
    DataFeed data_;
    LrSchedule schedule_;
    Evaluation evaluation_;
    OptimizerOptions optimizer_options_;
    Settings chosen_;  // asked_, with what the run chose where the user left it open: this is config.toml
    ModelSaver saver_;
    SeenSamples seen_;
    Manifest manifest_;
    std::unique_ptr<Model> model_;
    Optimizer optimizer_;
    ReferenceScores reference_;  // before a checkpoint replaces the starting weights
    Checkpoints checkpoints_;
    std::optional<RunLog> log_;  // on rank 0

    Stopwatch run_clock_;
    Stopwatch step_clock_;     // from when the step has its batch
    double data_seconds_ = 0;  // that this step waited for its batch
    bool is_finishing_ = false;
};

}  // namespace titanite
