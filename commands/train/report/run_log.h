// What a training run tells of itself: config.toml, metrics.jsonl, skipped.jsonl, report.html and TensorBoard's events
// in its folder, and the progress line.
#pragma once

#include <optional>

#include "commands/flags/settings.h"
#include "commands/train/evaluation.h"
#include "commands/train/report/report.h"
#include "commands/train/report/tensorboard.h"
#include "core/stopwatch.h"
#include "data/loader.h"
#include "model/step.h"

namespace titanite {

struct RankMetrics {
    std::array<char, 48> role{};
    bool in_decoder = true;
    int64_t tokens = 0;
    double data_seconds = 0;
    double wait_seconds = 0;
    double compute_seconds = 0;
    int64_t flops = 0;      // of matmuls, attention's among them
    double peak_flops = 0;  // a second; 0 if it is not known
    int64_t peak_bytes = 0;
    int64_t parameter_bytes = 0;
    int64_t data_bytes = 0;
};

struct StepMetrics {
    int64_t step = 0;
    Figures figures;
    double grad_norm = 0;
    double lr = 0;
    int64_t tokens = 0;
    int64_t label_tokens = 0;
    double seconds = 0;
    std::vector<RankMetrics> ranks;
    std::optional<RouterMetrics> routers;
    EvaluationResult evaluation;
};

// Given each rank's seconds of computing: the slowest and its ratio to the mean, if that is worth a warning.
std::optional<std::pair<int, double>> find_straggler(const std::vector<double>& seconds);

// Only one rank has one.
class RunLog {
public:
    // The folder must exist. What its files say of steps after `steps_done` is dropped.
    RunLog(const fs::path& out, int64_t steps_done, int64_t steps, bool balances_routers, bool skips_samples);
    RunLog(const RunLog&) = delete;
    ~RunLog();  // brings the report up to date, however the run ends

    void write_config(const Settings& settings);           // and again, if a choice has changed
    void add_initial(const EvaluationResult& evaluation);  // the one before step 1
    void add(const StepMetrics& metrics, const DataTally& tally, const DataTally* evaluation = nullptr);
    void flush();  // the lines for which there was no room
    void finish(const DataTally& tally);
    void mark_finished();  // once the model is saved

private:
    void write_if_possible(const std::function<void()>& write);
    void list_skipped(const DataTally& tally, size_t& listed);  // those that are new
    void add_evaluation(int64_t step, const EvaluationResult& evaluation);
    void write_report();
    void watch_balance(const StepMetrics& metrics);
    void show_progress(const StepMetrics& metrics);

    fs::path folder_;
    int64_t steps_done_;  // before this process
    int64_t steps_;
    int64_t last_step_;
    File metrics_;
    std::string unwritten_;
    bool has_failed_ = false;
    EventFile events_;
    EvaluationResult initial_;  // until step 1's line takes them
    Report report_;
    Stopwatch since_report_;
    double report_interval_ = 0;
    bool has_report_failed_ = false;
    std::optional<File> skipped_;
    size_t listed_ = 0;
    size_t listed_of_evaluation_ = 0;
    bool balances_routers_;
    std::vector<double> compute_seconds_;  // each rank's, since the last look at them
    int64_t next_look_ = 10;
    Stopwatch clock_;
    // Since the last progress line.
    Stopwatch shown_;
    double loss_ = 0;  // of each step, times its labels
    int64_t labels_ = 0;
    int64_t tokens_ = 0;
};

}  // namespace titanite
