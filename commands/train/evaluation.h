// A pass over some data with no gradients: for `titanite eval`, and between the steps of a run.
#pragma once

#include "commands/setup/data_feed.h"
#include "commands/train/reference_scores.h"
#include "commands/train/report/report_samples.h"
#include "model/step.h"

namespace titanite {

struct AllScores : Scores {
    Figures figures;  // the loss's, with those that only a whole pass gives
};

// Every rank must call these, and gets the sum over all of them. `each_batch` sees this rank's own results.
Scores sum_over_ranks(const Scores& mine, const World& world);
AllScores score_all(Model& model, DataFeed& data, const ReferenceScores& reference, const World& world,
                    const std::function<void(const BatchPlan&, const BatchResult&)>& each_batch = {});

// Both are empty if there was no evaluation.
struct EvaluationResult {
    Figures figures;
    std::string samples;    // as HTML, for the report
    uint32_t checksum = 0;  // of the samples' lengths, to tell whether two evaluations had the same data
};

// Every rank must make one, and make the same calls.
class Evaluation {
public:
    // Reads all the samples once, so that a bad one stops the run before it starts.
    Evaluation(const EvaluationSettings& settings, DataSettings data, const ModelSource& source,
               const DataFeed& training, int64_t steps);

    int64_t every() const { return every_; }

    const DataFeed* data() const { return data_ ? &*data_ : nullptr; }
    const DataTally* tally() const { return data_ ? &data_->loader.tally() : nullptr; }

    // Nothing if it is not due, or the run has no data for it. It is due after "step 0" too, for comparing with.
    EvaluationResult after(int64_t step, bool is_last, Model& model, const ReferenceScores& reference);

private:
    int64_t every_;
    uint32_t checksum_ = 0;
    const ModelSource& source_;
    const DataFeed& training_;
    const World& world_;
    std::optional<DataFeed> data_;
    std::optional<ReportSamples> samples_;
};

}  // namespace titanite
