// The two ends of the vision tower. Between them it is a stack of TransformerLayers.
// P counts patches, D is the ViT's width, and H the decoder's.
#pragma once

#include "model/config/config.h"
#include "model/layers/mlp.h"
#include "model/layers/norm.h"

namespace titanite {

// Patches do not overlap, so the convolution over them is one matmul. Learned positions are added to it.
class PatchEmbedding final : public Block {
public:
    PatchEmbedding(const Scope::Site& site, const VisionConfig& config);

    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const override;

private:
    Scope scope_;
    Linear projection_;
    const Param& positions_;
    int64_t table_side_;
};

// Joins the patches of each token, which are consecutive rows, and maps them to the decoder's width. The results
// then go to the ranks that have those tokens.
class Merger final : public Block {
public:
    // The main merger normalises each patch. DeepStack's normalise each token's patches together.
    enum class NormOver { patch, token };

    Merger(const Scope::Site& site, std::string name, const Block* source, const ModelConfig& config, NormOver over);

    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const override;
    Crossing crossing(const MicroBatch& batch) const override;

private:
    Scope scope_;
    int64_t output_width_;
    int64_t token_width_;  // 4D
    int64_t norm_width_;
    Norm norm_;
    GeluMlp mlp_;
};

}  // namespace titanite
