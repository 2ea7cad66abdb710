// One sample as the model sees it. Its images are measured, but not yet decoded.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "core/batch_plan.h"
#include "data/features.h"
#include "data/media/image.h"

namespace titanite {

constexpr int32_t no_label = -100;  // PyTorch's ignore_index

class Video;

// A still image, or a pair of a video's frames.
struct SampleImage {
    Media source;
    Grid grid;
    int64_t first_token = 0;  // where its run of image tokens starts
    ImageSize size;           // upright, before resizing
    std::shared_ptr<const Video> video;
    int64_t pair = 0;          // its place in the video
    int64_t repeat_token = 0;  // see ImageShape
};

struct Sample {
    std::vector<int32_t> input_ids;
    std::vector<int32_t> labels;  // the token itself where it is supervised, else no_label; never the first
    std::vector<SampleImage> images;
    int64_t cut = 0;                    // tokens lost to --max-tokens
    int64_t bytes_read = 0;             // from data and media files, to make this
    std::vector<std::string> warnings;  // what was left out of it, in words that do not depend on the sample
    PairShape pair;
    Features features;  // instead of all the tokens; their ids count as those

    SampleShape shape() const {
        if (!features.empty()) return {std::ssize(features.ids), 1};
        SampleShape shape{
            std::ssize(input_ids), std::ssize(labels) - std::count(labels.begin(), labels.end(), no_label), {}, pair};
        for (const SampleImage& image : images)
            shape.images.push_back({image.grid, image.first_token, image.repeat_token});
        return shape;
    }

    // Of that shape, but with no ids, labels or files: enough to give every token its position.
    static Sample blank(const SampleShape& shape) {
        Sample sample{std::vector<int32_t>(shape.tokens)};
        sample.pair = shape.pair;
        for (const ImageShape& image : shape.images)
            sample.images.push_back(
                {.grid = image, .first_token = image.first_token, .repeat_token = image.repeat_token});
        return sample;
    }

    // The sequences that the model sees: the sample itself, or a pair's chosen side and its rejected.
    std::vector<Sample> sides() const;
};

}  // namespace titanite
