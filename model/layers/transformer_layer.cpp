#include "model/layers/transformer_layer.h"

#include "model/layers/attention.h"
#include "model/layers/delta_net.h"
#include "model/layers/fp8/mlp.h"
#include "model/layers/image_tokens.h"
#include "model/layers/shared_expert.h"

namespace titanite {
namespace {

struct LayerSaved {
    Tensor x;
    Tensor normed1;
    std::any mixer;
    Tensor middle;
    Tensor normed2;
    std::any mlp;
};

std::unique_ptr<TokenMixer> decoder_mixer(const Scope& layer, const DecoderConfig& config, int64_t index) {
    if (config.mixers[index].delta_net) return std::make_unique<DeltaNet>(layer / "linear_attn", config, index);
    return std::make_unique<Attention>(layer / "self_attn", config, index);
}

std::unique_ptr<FeedForward> decoder_mlp(const Scope& scope, const DecoderConfig& config, int64_t index,
                                         ExpertLayout layout) {
    if (config.experts && config.experts->shared_width > 0)
        return std::make_unique<WithSharedExpert>(scope, config.width, *config.experts, layout, index);
    if (config.experts && config.experts->in_layer[index])
        return std::make_unique<Experts>(scope, config.width, *config.experts, layout, index);
    if (Fp8SwigluMlp::suits(scope, config.mlp_width))
        return std::make_unique<Fp8SwigluMlp>(scope, config.width, config.mlp_width);
    return std::make_unique<SwigluMlp>(scope, config.width, config.mlp_width);
}

}  // namespace

TransformerLayer::TransformerLayer(const Scope::Site& site, std::string name, Sources sources,
                                   const DecoderConfig& config, int64_t index, ExpertLayout layout)
    : Block(std::move(name), sources),
      context_(&MicroBatch::decoder),
      width_(config.width),
      scope_(site, *this),
      norm1_(Norm::rms(scope_ / "input_layernorm", config)),
      mixer_(decoder_mixer(scope_, config, index)),
      norm2_(Norm::rms(scope_ / "post_attention_layernorm", config)),
      mlp_(decoder_mlp(scope_ / "mlp", config, index, layout)) {}

TransformerLayer::TransformerLayer(const Scope::Site& site, std::string name, const Block* source,
                                   const VisionConfig& config)
    : Block(std::move(name), {source}),
      context_(&MicroBatch::vision),
      width_(config.width),
      scope_(site, *this),
      norm1_(Norm::layer(scope_ / "norm1", config.width)),
      mixer_(std::make_unique<Attention>(scope_ / "attn", config)),
      norm2_(Norm::layer(scope_ / "norm2", config.width)),
      mlp_(std::make_unique<GeluMlp>(scope_ / "mlp", config.width, config.mlp_width, config.width,
                                     config.exact_gelu ? Gelu::erf : Gelu::tanh)) {}

Tensor TransformerLayer::forward(const Pass& pass, std::any& saved, const Inputs& inputs) const {
    auto& [x, normed1, mixer, middle, normed2, mlp] = saved.emplace<LayerSaved>();  // all kept for backward
    const Split& tp = (pass.batch.*context_).tp;
    x = inputs[0];  // (T, H)

    normed1 = norm1_.forward(pass, x);
    middle = mixer_->forward(pass, mixer, normed1);
    pass.prefetch();
    normed2 = norm2_.add_and_forward(pass, middle, x);  // first middle += x, in the same kernel
    Tensor y = mlp_->forward(pass, tp, mlp, normed2);
    pass.run(Add{y, y, middle});
    if (inputs[1]) add_at_image_tokens(pass, y, inputs[1]);

    normed1 = pass.unless_recomputed(normed1);
    normed2 = pass.unless_recomputed(normed2);
    return y;
}

Block::Inputs TransformerLayer::backward(const Pass& whole, const std::any& saved, Tensor dy) const {
    const auto& [x, normed1, mixer, middle, normed2, mlp] = std::any_cast<const LayerSaved&>(saved);
    Pass pass = whole;  // a copy, so that backward can stop at the lowest trained tensor
    const Split& tp = (pass.batch.*context_).tp;

    const Tensor dfeatures = sources()[1] != nullptr ? take_image_tokens(pass, dy) : Tensor();
    pass.skips_dx = !learns_below_mlp();
    Tensor dnormed2 = mlp_->backward(pass, tp, mlp, normed2 ? normed2 : norm2_.forward(pass, middle), dy);
    if (pass.skips_dx) return {};
    const Tensor dmiddle = norm2_.backward(pass, middle, dnormed2, /*dskip=*/dy);
    dnormed2 = {};  // frees it
    pass.skips_dx = !follows_learning() && !norm1_.learns();
    const Tensor dnormed1 = mixer_->backward(pass, mixer, normed1 ? normed1 : norm1_.forward(pass, x), dmiddle);
    if (pass.skips_dx) return {};
    const Tensor dx = norm1_.backward(pass, x, dnormed1, /*dskip=*/dmiddle);
    return {dx, dfeatures};
}

bool TransformerLayer::learns_below_mlp() const {
    const auto is_below = [](const Param& param) { return param.slices[0].name.find(".mlp.") == std::string::npos; };
    return follows_learning() || std::ranges::any_of(buffers(), [&](const ParamBuffer* buffer) {
               return buffer->kind().learns() && std::ranges::any_of(buffer->params(), is_below);
           });
}

}  // namespace titanite
