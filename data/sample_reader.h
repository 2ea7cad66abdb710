// Reads one sample, and reports on it in a form that ranks can exchange: its shape, or what is wrong with it.
#pragma once

#include <limits>
#include <string>
#include <vector>

#include "data/chat/encoder.h"
#include "data/dataset.h"
#include "data/packing.h"

namespace titanite {

// A sample fits if tokens + image_weight * (its image tokens) is at most `tokens`.
struct MemoryLimit {
    int64_t tokens = std::numeric_limits<int32_t>::max();
    double image_weight = 0;  // what the vision tower adds to an image token's memory, in text tokens

    int64_t tower_cost(int64_t in_images) const {
        return static_cast<int64_t>(image_weight * static_cast<double>(in_images));
    }
    bool admits(int64_t length, int64_t in_images) const { return length + tower_cost(in_images) <= tokens; }
};

struct SampleReport {
    int64_t place = 0;  // in the run
    int64_t index = 0;  // in the data set
    SampleShape shape;
    bool cut = false;
    std::vector<std::string> warnings;
    Place where;          // only if there is something to say of it, since ranks that open no data cannot look it up
    std::string problem;  // empty if it is good
    bool fatal = false;   // the problem lies with the model or the flags, so skipping the sample would not help
};

std::string serialize(const std::vector<SampleReport>& reports);
// Joins what several ranks serialized, in order of place.
std::vector<SampleReport> merge_reports(const std::vector<std::string>& serialized);

// Threads can share one.
class SampleReader {
public:
    SampleReader(const Dataset& dataset, const Encoder& encoder, MemoryLimit limit)
        : dataset_(dataset), encoder_(encoder), limit_(limit) {}

    const Dataset& dataset() const { return dataset_; }
    const ImageProcessor* processor() const {
        return encoder_.options().images ? &*encoder_.options().images : nullptr;
    }

    int64_t image_tokens(const SampleShape& shape) const;

    // Fills in `report` for its index. With a pack, also appends those parts of the sample.
    // Adds what it reads to `bytes_read`. Returns the sample, which is empty if it is bad.
    Sample read(SampleReport& report, PackedSamples* pack, int64_t& bytes_read, const SampleParts& parts = {}) const;

private:
    void check_fits(const Sample& sample, const SampleShape& shape) const;

    const Dataset& dataset_;
    const Encoder& encoder_;
    MemoryLimit limit_;
};

}  // namespace titanite
