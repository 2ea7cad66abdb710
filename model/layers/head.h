// The final norm, the logits and the loss, for the supervised rows only.
//
//     normed = norm(x[rows])                   dx[rows] = norm'(dnormed), and 0 in the other rows
//     logits = normed wᵀ                       dnormed = dlogits w
//     loss = cross_entropy(logits, targets)    dlogits = (softmax(logits) - onehot(targets)) / the step's labels
//
// The right column is the backward pass, read from the bottom up. It starts here, so it is given no dy.
//
// Logits are by far the widest activation, so they exist for one chunk of rows at a time. A chunk's backward follows
// its forward at once, which in training moves all that work into backward().
#pragma once

#include "kernels/cross_entropy.h"
#include "model/config/config.h"
#include "model/layers/linear.h"
#include "model/layers/norm.h"

namespace titanite {

class Head final : public Block {
public:
    // `tied_table` is the embedding's, or null if the head has a matrix of its own.
    Head(const Scope::Site& site, const Block* source, const ModelConfig& config, const Param* tied_table);

    Tensor forward(const Pass& pass, std::any& saved, const Inputs& inputs) const override;
    Inputs backward(const Pass& pass, const std::any& saved, Tensor dy) const override;

private:
    // Fills the micro-batch's scores. In training, also returns the gradient of `my_normed`.
    Tensor score(Pass pass, const Tensor& my_normed) const;
    void cross_entropy(const Pass& pass, const CrossEntropy& op) const;

    Scope scope_;
    Norm norm_;
    int64_t first_id_;
    Linear output_;
};

}  // namespace titanite
