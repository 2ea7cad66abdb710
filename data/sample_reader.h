// Reads one sample, and reports on it in a form that ranks can exchange: its shape, or what is wrong with it.
#pragma once

#include <string>
#include <vector>

#include "core/error.h"
#include "data/chat/encoder.h"
#include "data/dataset.h"
#include "data/packing.h"

namespace titanite {

struct SampleReport {
    int64_t place = 0;  // in the run
    int64_t index = 0;  // in the data set
    SampleShape shape;
    bool cut = false;
    std::vector<std::string> warnings;
    Place where;          // only if there is something to say of it, since ranks that open no data cannot look it up
    std::string problem;  // empty if it is good
    bool fatal = false;   // the problem lies with the model or the flags, so skipping the sample would not help
    std::shared_ptr<const Sample> sample;  // if this rank has it, so that it need not be tokenized again
};

// The samples go along, up to `most_tokens` in all, except for those with a video or with images inside the record.
std::string serialize(const std::vector<SampleReport>& reports, int64_t most_tokens);
// Joins what several ranks serialized, in order of place.
std::vector<SampleReport> merge_reports(const std::vector<std::string>& serialized);

// Threads can share one.
class SampleReader {
public:
    // A sample is bad if there are limits, and none admits it.
    SampleReader(const Dataset& dataset, const Encoder& encoder, MemoryLimits limits)
        : dataset_(dataset), encoder_(encoder), limits_(std::move(limits)) {}

    const Dataset& dataset() const { return dataset_; }
    const ImageProcessor* processor() const {
        return encoder_.options().images ? &*encoder_.options().images : nullptr;
    }

    int64_t image_tokens(const SampleShape& shape) const;

    // Fills in `report` for its index. With a micro-batch, also appends those parts of the sample.
    // Adds what it reads to `bytes_read`. Returns the sample, which is empty if it is bad.
    Sample read(SampleReport& report, PackedSamples* packed, int64_t& bytes_read, const SampleParts& parts = {}) const;

    // Makes `error` the sample's problem.
    void blame(SampleReport& report, const InputError& error) const;

private:
    void check_fits(const Sample& sample, const SampleShape& shape) const;

    const Dataset& dataset_;
    const Encoder& encoder_;
    MemoryLimits limits_;
};

}  // namespace titanite
