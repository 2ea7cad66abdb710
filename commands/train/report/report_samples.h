// The report's few held-out samples: their text and pictures, and which of their labels the model predicts.
#pragma once

#include "data/loader.h"
#include "model/step.h"
#include "parallel/comm/world.h"

namespace titanite {

// Every rank makes one, and makes the same calls.
class ReportSamples {
public:
    // Takes the first that are good. The loader must have been through them.
    ReportSamples(const SampleReader& reader, const DataTally& tally, const Encoder& encoder, const World& world);

    // For each batch of a pass in file order, and then once.
    void note(const BatchPlan& plan, const BatchResult& result);
    std::string take_html();

private:
    struct Shown {
        std::string place;
        Sample sample;
        std::vector<std::vector<std::string>> pictures;  // as HTML, for each image of each side
    };

    std::string html_of(const Shown& shown, std::span<const LabelScore> labels) const;
    std::string html_of(const Sample& side, const std::vector<std::string>& pictures, int64_t first,
                        std::span<const LabelScore> labels) const;

    const Encoder& encoder_;
    const World& world_;
    std::vector<Shown> shown_;     // on the lowest rank that has opened the data
    int64_t passed_ = 0;           // samples, in this pass
    Json scored_ = Json::array();  // this rank's
};

}  // namespace titanite
