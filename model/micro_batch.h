// Everything that the blocks need to know about one micro-batch, on the device.
// T counts tokens, N labels and P patches.
#pragma once

#include "data/packing.h"
#include "kernels/attention.h"

namespace titanite {

class Model;

// The keys and values of the tokens so far, for generating one sequence.
struct KvCache {
    std::vector<Tensor> layers;  // each (capacity, 2 Hk d): keys, then values
    int64_t length = 0;
};

// Which tokens attend to which, and where each one stands. The decoder has one of these, and the ViT another.
struct AttentionContext {
    Sequences sequences;
    Tensor rope_table;
    const KvCache* cache = nullptr;
};

struct MicroBatch {
    Tensor ids;          // (T); -1 for image tokens
    Tensor image_rows;   // where those are
    Tensor target_rows;  // (N)
    Tensor targets;      // (N)
    AttentionContext decoder;

    Tensor patches;       // (P, patch_values)
    Tensor patch_places;  // (P, 4)
    AttentionContext vision;

    // The head's results. It fills `logits` if that is present, and otherwise `scores`.
    Tensor scores;             // (N, 2): see CrossEntropy
    Tensor logits;             // (N, V) fp32
    float gradient_scale = 0;  // 1 / the whole step's labels, so that from there on gradients are only summed
};

// Sizes come from the plan alone, so on the null device `samples` may be empty.
MicroBatch upload_micro_batch(const Model& model, const BatchPlan& plan, const Pack& pack,
                              const PackedSamples& samples);

}  // namespace titanite
