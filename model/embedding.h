// The decoder's input: a row of the table for each text token, and the vision tower's features for each image token.
//
// Under tensor parallelism a rank has some of the vocabulary, and gives zeros for other words.
#pragma once

#include "model/config.h"
#include "model/image_tokens.h"
#include "model/scope.h"

namespace titanite {

class Embedding final : public Block {
public:
    // `merger` is null in a text model.
    Embedding(const Scope::Tower& tower, std::string name, const Block* merger, const DecoderConfig& config)
        : Block(std::move(name), {merger}),
          scope_(tower, *this),
          table_(scope_.split().random(
              {scope_.weight({config.vocabulary, config.width}).only_rows(share_of(config.vocabulary, tower.tp))})),
          padding_id_(static_cast<int32_t>(config.padding_id - table_.pieces[0].rows.first)) {}

    const Param& table() const { return table_; }

    Tensor forward(const Pass& pass, std::any& /*saved*/, const Inputs& inputs) const override {
        Tensor x = pass.batch.decoder.tp.reduce_scatter(
            gather_rows(pass, table_.weight(), pass.batch.ids));  // leaves zeros at image tokens
        if (inputs[0]) add_at_image_tokens(pass, x, inputs[0]);
        return x;
    }

    Inputs backward(const Pass& pass, const std::any& /*saved*/, Tensor dy) const override {
        pass.run(
            EmbeddingBackward{table_.gradient(), pass.batch.decoder.tp.all_gather(dy), pass.batch.ids, padding_id_});
        return {sources()[0] != nullptr ? take_image_tokens(pass, dy) : Tensor()};
    }

    Tensor empty_output(const Pass& pass) const override { return pass.empty(pass.batch.tokens(), table_.columns); }

private:
    Scope scope_;
    const Param& table_;
    int32_t padding_id_;
};

}  // namespace titanite
