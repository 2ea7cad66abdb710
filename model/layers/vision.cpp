#include "model/layers/vision.h"

#include "kernels/patches.h"
#include "model/layers/gather.h"
#include "model/micro_batch.h"

namespace titanite {
namespace {

struct MergerSaved {
    Tensor x;
    Tensor normed;
    std::any mlp;
};

// A view of the same numbers, so its backward is the view back.
Tensor with_width(const Tensor& x, int64_t width) { return x.reshape(x.size() / width, width); }

// Both sides of a pair get the same features, so the gradient is the sum of the two sides'.
Tensor with_repeats(const Pass& pass, const Tensor& y) {
    return pass.batch.sent_rows ? gather_rows(pass, y, pass.batch.sent_rows) : y;
}
Tensor sum_repeats(const Pass& pass, const Tensor& dy) {
    if (!pass.batch.sent_rows) return dy;
    Tensor sum = gather_rows(pass, dy, pass.batch.sent_at[0]);
    pass.run(Add{sum, sum, gather_rows(pass, dy, pass.batch.sent_at[1])});
    return sum;
}

Linear patch_projection(const Scope& scope, const VisionConfig& config) {
    const Param& kernel = scope.random({scope.weight({config.width, 3, config.frames, config.patch, config.patch})});
    return Linear(kernel, &scope.zeros({scope.bias(config.width)}));
}

}  // namespace

PatchEmbedding::PatchEmbedding(const Scope::Site& site, const VisionConfig& config)
    : Block("model.visual.patch_embed", {}),
      scope_(site, *this),
      projection_(patch_projection(scope_ / "proj", config)),
      positions_(scope_.random(
          {scope_.at("model.visual.pos_embed").weight({config.table_side * config.table_side, config.width})})),
      table_side_(config.table_side) {}

Tensor PatchEmbedding::forward(const Pass& pass, std::any& /*saved*/, const Inputs& /*inputs*/) const {
    Tensor x = projection_.forward(pass, pass.batch.patches);  // (P, D)
    pass.run(AddPositions{x, positions_.weight(), pass.batch.patch_places, table_side_});
    return x;
}

// x is a sum, so both its terms get dy.
Block::Inputs PatchEmbedding::backward(const Pass& pass, const std::any& /*saved*/, Tensor dy) const {
    if (positions_.learns())
        pass.run(PositionsBackward{positions_.gradient(), dy, pass.batch.patch_places, table_side_});
    projection_.add_gradients(pass, pass.batch.patches, dy);  // pixels need no gradient
    return {};
}

Merger::Merger(const Scope::Site& site, std::string name, const Block* source, const ModelConfig& config, NormOver over)
    : Block(std::move(name), {source}),
      scope_(site, *this),
      output_width_(config.decoder.width),
      token_width_(config.vision->merge * config.vision->merge * config.vision->width),
      norm_width_(over == NormOver::token ? token_width_ : config.vision->width),
      norm_(Norm::layer(scope_ / "norm", norm_width_)),
      mlp_(scope_, token_width_, token_width_, config.decoder.width, Gelu::erf) {}

Tensor Merger::forward(const Pass& pass, std::any& saved, const Inputs& inputs) const {
    auto& [x, normed, mlp] = saved.emplace<MergerSaved>();
    x = inputs[0];  // (P, D)
    normed = with_width(norm_.forward(pass, with_width(x, norm_width_)), token_width_);
    return with_repeats(pass, mlp_.forward(pass, pass.batch.merged, mlp, normed));  // (P / 4, H)
}

Block::Inputs Merger::backward(const Pass& pass, const std::any& saved, Tensor dy) const {
    const auto& [x, normed, mlp] = std::any_cast<const MergerSaved&>(saved);
    const Tensor dnormed = mlp_.backward(pass, pass.batch.merged, mlp, normed, sum_repeats(pass, dy));
    const Tensor dx = norm_.backward(pass, with_width(x, norm_width_), with_width(dnormed, norm_width_));
    return {with_width(dx, x.columns())};
}

Block::Crossing Merger::crossing(const MicroBatch& batch) const {
    return {batch.image_rows.size(), output_width_, &batch.image_route};
}

}  // namespace titanite
