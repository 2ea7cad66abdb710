// What `inspect` tells people about a whole data set.
#pragma once

#include <map>

#include "commands/flags/settings.h"
#include "data/dataset.h"

namespace titanite {

class DataSummary {
public:
    DataSummary(const BatchSettings& batch, int64_t seed, bool skips, const Dataset& dataset, const Encoder& encoder)
        : batch_(batch), seed_(seed), skips_(skips), dataset_(dataset), encoder_(encoder) {}

    void add(int64_t index, const Sample& sample);
    int64_t samples() const { return std::ssize(lengths_); }
    std::string text(int64_t bad_samples) const;

private:
    // The samples of which something is true.
    struct Finding {
        int64_t count = 0;
        std::vector<int64_t> first_few;

        void add(int64_t index);
    };

    std::string lengths_text() const;
    std::string images_text() const;
    std::string videos_text() const;
    std::string packing_text() const;
    std::string text_of(const Finding& finding) const;

    const BatchSettings& batch_;
    int64_t seed_;
    bool skips_;  // bad samples
    const Dataset& dataset_;
    const Encoder& encoder_;
    std::vector<int64_t> lengths_;
    int64_t labels_ = 0;
    int64_t cut_tokens_ = 0;
    Finding cut_;
    Finding unlabelled_;
    std::map<std::string, Finding> warnings_;

    int64_t images_ = 0;
    int64_t image_tokens_ = 0;
    int64_t shrunk_ = 0;
    int64_t enlarged_ = 0;
    SampleImage smallest_;
    SampleImage largest_;

    int64_t videos_ = 0;
    int64_t video_tokens_ = 0;
    SampleImage largest_video_;
};

// "640x480 → 320x256, 80 tokens", and before that a video's count of frames.
std::string describe_resizing(const SampleImage& image, const ImageProcessor& processor);

}  // namespace titanite
