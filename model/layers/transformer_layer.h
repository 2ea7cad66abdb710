// A pre-norm transformer layer. Decoder layers and ViT blocks differ only in the parts that they are given.
//
//     middle = x + mixer(norm1(x))          attention, or a delta net
//     y = middle + mlp(norm2(middle))
//
// A sum hands its gradient to both its terms, and a tensor that is used twice gets the sum of two gradients. So, with
// f' for the backward of f:
//
//     dmiddle = dy + norm2'(mlp'(dy))
//     dx = dmiddle + norm1'(mixer'(dmiddle))
//
// The first few decoder layers have a second input, DeepStack's image features, which they add to y at image tokens.
#pragma once

#include "model/layers/experts.h"
#include "model/layers/norm.h"
#include "model/layers/token_mixer.h"
#include "model/micro_batch.h"

namespace titanite {

class TransformerLayer final : public Block {
public:
    TransformerLayer(const Scope::Site& site, std::string name, Sources sources, const DecoderConfig& config,
                     int64_t index, ExpertLayout layout);
    TransformerLayer(const Scope::Site& site, std::string name, const Block* source, const VisionConfig& config);

    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const override;

    Crossing crossing(const MicroBatch& batch) const override { return {batch.tokens(), width_}; }

private:
    bool learns_below_mlp() const;

    AttentionContext MicroBatch::*context_;  // the decoder's or the ViT's
    int64_t width_;
    Scope scope_;
    Norm norm1_;
    std::unique_ptr<TokenMixer> mixer_;
    Norm norm2_;
    std::unique_ptr<FeedForward> mlp_;
};

}  // namespace titanite
