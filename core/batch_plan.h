// The shapes of one step's batch, and which rank runs which samples together.
// It is plain data, the same on every rank, so a rank knows every size without opening any data.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <vector>

#include "core/extent.h"

namespace titanite {

// An image after resizing, counted in patches: the h and w of transformers' image_grid_thw.
struct Grid {
    int64_t rows = 0;
    int64_t columns = 0;

    int64_t patches() const { return rows * columns; }
    bool operator==(const Grid&) const = default;
};

struct ImageShape : Grid {
    int64_t first_token = 0;   // where its run of image tokens starts in the sample
    int64_t repeat_token = 0;  // and where it starts again, if both sides of a pair show it; else 0

    bool operator==(const ImageShape&) const = default;
};

// For preference tuning a sample is a pair of sequences, end to end: the chosen, and then the rejected. So the two
// always share a micro-batch. Any other sample has no rejected side, and zeros here.
struct PairShape {
    int64_t rejected_tokens = 0;
    int64_t rejected_labels = 0;
    uint64_t content = 0;  // a hash of all that the model sees of the pair

    bool operator==(const PairShape&) const = default;
};

// The sum of the log probabilities of each side's labels, under some model.
struct PairScore {
    float chosen = 0;
    float rejected = 0;

    bool operator==(const PairScore&) const = default;
};

struct SampleShape {
    int64_t tokens = 0;  // image tokens included
    int64_t labels = 0;  // supervised tokens
    std::vector<ImageShape> images;
    PairShape pair;

    int64_t patches() const;
    bool operator==(const SampleShape&) const = default;
};

// One rank's micro-batch: samples that are packed end to end and run together. It may be empty.
struct MicroBatchShape {
    std::vector<int> samples;  // places in BatchPlan::samples, ascending
    int64_t tokens = 0;
    int64_t labels = 0;
    int64_t images = 0;
    int64_t patches = 0;

    bool operator==(const MicroBatchShape&) const = default;
};

// A micro-batch's counts, whether it is whole or in two halves (parallel/interleaving.h). It lists no samples.
MicroBatchShape totals_of(const std::vector<MicroBatchShape>& micro_batches, Extent halves);

// Activation checkpointing: of nothing, of what is cheap to make again, or of whole blocks.
enum class Recompute { none, selective, full };
const char* name_of(Recompute recompute);

// What one micro-batch can hold. Memory is counted in text tokens, and an image's patches cost extra.
struct MemoryLimit {
    int64_t tokens = std::numeric_limits<int32_t>::max();
    double patch_weight = 0;  // what the vision tower takes for a patch

    int64_t cost(int64_t length, int64_t patches) const {
        return length + static_cast<int64_t>(patch_weight * static_cast<double>(patches));
    }
    bool admits(const SampleShape& sample) const { return cost(sample.tokens, sample.patches()) <= tokens; }
};

// For each amount of recomputation that a run may use.
using MemoryLimits = std::map<Recompute, MemoryLimit>;

struct BatchPlan {
    std::vector<SampleShape> samples;
    std::vector<std::vector<MicroBatchShape>>
        micro_batches;  // [data-parallel rank][micro-batch]; all ranks have equally many
    Cuts halves;        // which of them run together: each alone, or in pairs after split_in_halves()
    int64_t tokens = 0;
    int64_t labels = 0;
    Recompute recompute = Recompute::none;
    std::vector<PairScore> reference;  // DPO's, for each sample; if it is empty they count as 0

    bool operator==(const BatchPlan&) const = default;
};

// Shares the samples evenly among `ranks`, in few micro-batches of at most `micro_tokens` tokens each, and within
// `limit`. A larger sample gets a micro-batch to itself. As far as there are samples for it, each rank gets at least
// `least_rounds` micro-batches.
BatchPlan plan_batch(std::vector<SampleShape> samples, int ranks, int64_t micro_tokens, int64_t least_rounds = 1,
                     const MemoryLimit& limit = {});

// How a run makes micro-batches of its batches.
struct PackingRules {
    int ranks = 1;
    int64_t micro_tokens = 1;
    int64_t least_rounds = 1;
    MemoryLimits limits{{Recompute::none, {}}};
    bool in_halves = false;

    // The ways to run these samples, to be tried in turn: the least recomputation that admits them all, with smaller
    // and smaller micro-batches, and then more. There is always one.
    using Way = std::pair<Recompute, MemoryLimit>;
    std::vector<Way> ways_for(const std::vector<SampleShape>& samples) const;

    BatchPlan plan(std::vector<SampleShape> samples, const Way& way) const;
};

// Deals each micro-batch's samples into two halves of like size, unless no rank has more than one in it.
BatchPlan split_in_halves(BatchPlan plan);

}  // namespace titanite
