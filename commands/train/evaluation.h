// A pass over some data with no gradients: for `titanite eval`, and between the steps of a run.
#pragma once

#include "commands/setup/data_feed.h"
#include "model/step.h"

namespace titanite {

// Every rank must call this, and gets the sum over all of them.
Scores score_all(Model& model, DataFeed& data, const World& world);

// Every rank must make one, and make the same calls.
class Evaluation {
public:
    // Reads all the samples once, so that a bad one stops the run before it starts.
    Evaluation(const EvaluationSettings& settings, DataSettings data, const ModelSource& source,
               const DataFeed& training, int64_t steps);

    int64_t every() const { return every_; }

    const DataFeed* data() const { return data_ ? &*data_ : nullptr; }
    const DataTally* tally() const { return data_ ? &data_->loader.tally() : nullptr; }

    // Nothing if it is not due, or the run has no data for it.
    std::optional<double> loss_after(int64_t step, bool is_last, Model& model);

private:
    int64_t every_;
    const ModelSource& source_;
    const DataFeed& training_;
    const World& world_;
    std::optional<DataFeed> data_;
};

}  // namespace titanite
