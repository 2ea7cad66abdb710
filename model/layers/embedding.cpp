#include "model/layers/embedding.h"

#include "kernels/elementwise.h"
#include "model/layers/image_tokens.h"

namespace titanite {

Embedding::Embedding(const Scope::Site& site, std::string name, const DecoderConfig& config)
    : Block(std::move(name), {}),
      scope_(site, *this),
      table_(scope_.split().random(
          {scope_.weight({config.vocabulary, config.width}).only_rows(share_of(config.vocabulary, site.tp))})),
      padding_id_(static_cast<int32_t>(config.padding_id - table_.slices[0].rows.first)) {}

Tensor Embedding::forward(const Pass& pass, std::any& /*saved*/, const Inputs& /*inputs*/) const {
    const Split& tp = pass.batch.decoder.tp;
    const Tensor term = tp.empty(pass.dtype, table_.columns);
    pass.run(GatherRows{term, table_.weight(), pass.batch.ids});
    return pass.await(tp.reduce_scatter(term));
}

Block::Inputs Embedding::backward(const Pass& pass, const std::any& /*saved*/, Tensor dy) const {
    const Tensor all_dy = pass.await(pass.batch.decoder.tp.all_gather(dy));
    pass.run(EmbeddingBackward{table_.gradient(), all_dy, pass.batch.ids, padding_id_});
    return {};
}

Block::Crossing Embedding::crossing(const MicroBatch& batch) const { return {batch.tokens(), table_.columns}; }

ShardedEmbedding::ShardedEmbedding(const Scope::Site& site, std::string name, const DecoderConfig& config)
    : Block(std::move(name), {}),
      scope_(site, *this),
      width_(config.width),
      table_(
          scope_.split().random({scope_.weight({config.vocabulary, width_}).only_columns(share_of(width_, site.tp))})),
      padding_id_(static_cast<int32_t>(config.padding_id)) {}

Tensor ShardedEmbedding::forward(const Pass& pass, std::any& /*saved*/, const Inputs& /*inputs*/) const {
    const Split& lookups = pass.batch.lookups;
    lookups.fill_in(pass.batch.ids);
    const Tensor found = gather_rows(pass, table_.weight(), pass.batch.ids);  // (all the ranks' T, H / ranks)

    Tensor x = pass.empty(lookups.mine().count, width_);
    const auto strips = strips_of(pass, x);
    const auto outgoing = [&](int member) { return lookups.rows_of(found, member); };
    const auto incoming = [&](int member) { return strips[member].second; };
    lookups.group->exchange({"all_to_all", reads(found), writes(), 0}, outgoing, incoming).wait();
    for (const auto& [columns, arrived] : strips) pass.run(Copy{columns, arrived});
    return x;
}

Block::Inputs ShardedEmbedding::backward(const Pass& pass, const std::any& /*saved*/, Tensor dy) const {
    const Split& lookups = pass.batch.lookups;
    const auto strips = strips_of(pass, dy);
    for (const auto& [columns, leaving] : strips) pass.run(Copy{leaving, columns});
    const Tensor dfound = pass.empty(lookups.cuts.total(), table_.columns);
    const auto outgoing = [&](int member) { return strips[member].second; };
    const auto incoming = [&](int member) { return lookups.rows_of(dfound, member); };
    lookups.group->exchange({"all_to_all", reads(dy), writes(dfound), 0}, outgoing, incoming).wait();

    pass.run(EmbeddingBackward{table_.gradient(), dfound, pass.batch.ids, padding_id_});
    return {};
}

Block::Crossing ShardedEmbedding::crossing(const MicroBatch& batch) const {
    return {batch.tokens(), width_, &batch.word_route};
}

std::vector<std::pair<Tensor, Tensor>> ShardedEmbedding::strips_of(const Pass& pass, const Tensor& x) const {
    std::vector<std::pair<Tensor, Tensor>> strips;
    for (int member = 0; member < scope_.tp().size(); member++) {
        const Extent columns = share_of(width_, scope_.tp().size(), member);
        strips.emplace_back(x.slice_columns(columns.first, columns.count), pass.empty(x.rows(), columns.count));
    }
    return strips;
}

Tensor ImageInput::forward(const Pass& pass, std::any& /*saved*/, const Inputs& inputs) const {
    if (!inputs[1]) return inputs[0];
    Tensor x = pass.device.empty_like(inputs[0]);
    pass.run(Copy{x, inputs[0]});
    add_at_image_tokens(pass, x, inputs[1]);
    return x;
}

Block::Inputs ImageInput::backward(const Pass& pass, const std::any& /*saved*/, Tensor dy) const {
    return {dy, take_image_tokens(pass, dy)};
}

Block::Crossing ImageInput::crossing(const MicroBatch& batch) const { return {batch.tokens(), width_}; }

}  // namespace titanite
