// The decoder's input: a row of the table for each text token, and the vision tower's features for each image token.
//
//     x[t] = table[ids[t]]        dtable[ids[t]] += dx[t]
//
// V is the size of the vocabulary, T counts tokens, and H is the decoder's width.
#pragma once

#include "model/config/config.h"
#include "model/layers/scope.h"

namespace titanite {

// On the decoder's own ranks, the table is a weight like any other, and is gathered for use. Under tensor parallelism
// a rank has some of the vocabulary, and gives zeros for other words.
class Embedding final : public Block {
public:
    Embedding(const Scope::Site& site, std::string name, const DecoderConfig& config);

    const Param& table() const { return table_; }

    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const override;
    Crossing crossing(const MicroBatch& batch) const override;

private:
    Scope scope_;
    const Param& table_;
    int32_t padding_id_;
};

// On ranks of its own, the table never moves. Each rank looks up the words of the decoder's ranks beside it: the ids go
// to all, and the rows come back.
//
// A rank has some columns of every row. With whole rows, the rank with the commonest words would do most of the work,
// and only the data could tell a message's size.
class ShardedEmbedding final : public Block {
public:
    ShardedEmbedding(const Scope::Site& site, std::string name, const DecoderConfig& config);

    const Param& table() const { return table_; }

    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const override;
    Crossing crossing(const MicroBatch& batch) const override;

private:
    // Each member's columns of this rank's rows `x`, and as many contiguous tensors of the same shapes.
    std::vector<std::pair<Tensor, Tensor>> strips_of(const Pass& pass, const Tensor& x) const;

    Scope scope_;
    int64_t width_;
    const Param& table_;
    int32_t padding_id_;
};

// Either embedding leaves zeros at image tokens, and this puts the merger's features there.
class ImageInput final : public Block {
public:
    ImageInput(const Block* embedding, const Block* merger, int64_t width)
        : Block("image_input", {embedding, merger}), width_(width) {}

    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const override;
    Crossing crossing(const MicroBatch& batch) const override;

private:
    int64_t width_;
};

}  // namespace titanite
