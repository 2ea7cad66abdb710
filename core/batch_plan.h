// The shapes of one step's batch, and which rank runs which samples together.
// It is plain data, the same on every rank, so a rank knows every size without opening any data.
#pragma once

#include <cstdint>
#include <vector>

namespace titanite {

// An image after resizing, counted in patches: the h and w of transformers' image_grid_thw.
struct Grid {
    int64_t rows = 0;
    int64_t columns = 0;

    int64_t patches() const { return rows * columns; }
    bool operator==(const Grid&) const = default;
};

struct ImageShape : Grid {
    int64_t first_token = 0;  // where its run of image tokens starts in the sample

    bool operator==(const ImageShape&) const = default;
};

struct SampleShape {
    int64_t tokens = 0;  // image tokens included
    int64_t labels = 0;  // supervised tokens
    std::vector<ImageShape> images;

    int64_t patches() const;
    bool operator==(const SampleShape&) const = default;
};

// One rank's micro-batch: samples that are packed end to end and run together. It may be empty.
struct Pack {
    std::vector<int> samples;  // places in BatchPlan::samples, ascending
    int64_t tokens = 0;
    int64_t labels = 0;
    int64_t images = 0;
    int64_t patches = 0;
};

struct BatchPlan {
    std::vector<SampleShape> samples;
    std::vector<std::vector<Pack>> packs;  // [data-parallel rank][micro-batch]; all ranks have equally many
    int64_t tokens = 0;
    int64_t labels = 0;
};

// Shares the samples evenly among `ranks`, in few micro-batches of at most `micro_tokens` tokens each.
// A longer sample gets a micro-batch to itself. As far as there are samples for it, each rank gets at least
// `least_rounds` micro-batches.
BatchPlan plan_batch(std::vector<SampleShape> samples, int ranks, int64_t micro_tokens, int64_t least_rounds = 1);

}  // namespace titanite
