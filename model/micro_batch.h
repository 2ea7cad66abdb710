// Everything that the blocks need to know about one micro-batch, on the device.
//
// There is no batch dimension and no padding: samples lie end to end, as for FlashAttention's varlen functions.
// T counts tokens, N labels and P patches, and model/config/config.h has the other letters. A rank has its own rows of
// each, and only what its blocks need.
#pragma once

#include <any>

#include "data/packing.h"
#include "kernels/attention.h"
#include "model/config/config.h"
#include "model/loss.h"
#include "parallel/layout.h"
#include "parallel/route.h"
#include "parallel/split.h"

namespace titanite {

class Model;
struct GenerationCache;

// Which tokens attend to which, and where each one stands. The decoder has one of these, and the ViT another.
struct AttentionContext {
    Sequences sequences;  // where each sample, or each image, starts: cu_seqlens
    Split cp;             // all the tokens, cut among the ranks of context parallelism
    Split tp;             // this rank's share of those, cut again by sequence parallelism
    Tensor rope_table;    // cosines and sines, for the share that cp gives it
    const GenerationCache* cache = nullptr;
    std::vector<int64_t> lengths;  // of the sequences

    // For a layer with a sliding window. One that hides nothing is left out, so that any kernel can serve.
    Sequences within(int64_t window) const;
};

struct MicroBatch {
    int64_t tokens() const { return decoder.tp.mine().count; }  // that this rank has between blocks

    // (T / cp), within this rank's vocabulary; -1 for ids outside it, and for image tokens. For a placed embedding it
    // has room for all the tower's lookups, and holds this rank's.
    Tensor ids;
    Split lookups;     // those ids, cut among the tower's ranks
    Route word_route;  // from this rank's lookups to the decoder's tokens

    Tensor image_rows;  // which of this rank's tokens are those of images
    AttentionContext decoder;

    // The labels, cut as their tokens are.
    Split cp_labels;
    Split tp_labels;
    Tensor target_rows;  // (N / cp tp): which of this rank's tokens must predict one
    Tensor targets;      // (N / cp): the ids that they must predict

    // Of the images that this rank's TP group of the ViT encodes.
    Tensor patches;       // (P / tp, patch_values)
    Tensor patch_places;  // (P / tp, 4)
    AttentionContext vision;
    Split merged;       // their tokens
    Route image_route;  // from those to `image_rows`
    // Present only if both sides of a pair show an image, whose tokens then go out twice: which of this rank's to
    // send, and where among those each is sent first, and again (or -1).
    Tensor sent_rows;
    std::array<Tensor, 2> sent_at;

    int64_t tokens_through = 0;  // for the metrics: this rank's in the decoder, or else in its first tower

    // The head's results. It fills `logits` if that is present, and otherwise `scores`.
    Tensor scores;             // (N, 2): see CrossEntropy
    Tensor logits;             // (N, V) fp32
    float gradient_scale = 0;  // 1 / the terms of the step's loss, so that from there on gradients are only summed
    WeighLabels weigh_labels;  // in training, if the loss has weights

    // For the routers.
    std::vector<int64_t> ep_tokens;  // of each rank that shares out the experts with this one
    Tensor sample_offsets;           // among this rank's tokens
    Tensor router_tally;      // (layers, E + 1), added to: how often each expert was chosen, then the balancing losses
    float balance_scale = 0;  // of each token's balancing loss in each layer

    std::any other_inputs;  // for a Network that reads no tokens
};

// What a rank must load for a micro-batch, by the samples' places in the plan.
std::vector<std::pair<int, SampleParts>> samples_needed(const ModelConfig& config, const Layout& layout, int rank,
                                                        const BatchPlan& plan, int index);

// Sizes come from the plan alone, so on the null device `samples` may be empty.
MicroBatch upload_micro_batch(const Model& model, const BatchPlan& plan, int index, const PackedSamples& samples);

}  // namespace titanite
