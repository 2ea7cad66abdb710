// From the data's flags to a loader of batches.
#pragma once

#include "commands/setup/memory_check.h"
#include "commands/setup/model_source.h"
#include "data/loader.h"

namespace titanite {

// The batch of a step of `train`, for one process that decodes no images. Each sample is a micro-batch.
Batch read_batch(const Settings& settings, ModelFolder& model, int64_t step);

// The data set as batches that fit this model in this machine's memory. Every rank must make one.
struct DataFeed {
    DataFeed(const Settings& settings, ModelSource& source, const Machine& machine, const World& world);

    // One pass over other samples, in batches like those of training.
    DataFeed(Dataset other, const ModelSource& source, const DataFeed& training);

    // What --micro-tokens comes to for text, in this memory and with the least recomputation.
    int64_t micro_tokens() const;
    void warn_if_lowered(std::optional<int64_t> asked) const;

    // Tells the user what was cut, skipped or without labels.
    void report() const;

    Dataset dataset;
    MemoryGuard memory;
    MemoryLimits limits;
    SampleReader reader;
    Loader loader;
};

}  // namespace titanite
