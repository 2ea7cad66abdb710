// The final norm, the logits and each label's cross-entropy, for the supervised rows only. What the run's loss makes of
// those is in model/loss.h: here it is only a weight for each label.
//
//     normed = norm(x[rows])                   dx[rows] = norm'(dnormed), and 0 in the other rows
//     logits = normed wᵀ                       dnormed = dlogits w
//     scores = cross_entropy(logits, targets)  dlogits = (softmax(logits) - onehot(targets)) * weights
//
// The right column is the backward pass, read from the bottom up. It starts here, so it is given no dy.
//
// Logits are by far the widest activation, so they exist for one chunk of rows at a time. A chunk's backward follows
// its forward at once, which in training moves all that work into backward(). If the weights depend on the
// scores, as DPO's do, the logits are made twice; no layer before them is.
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
    Tensor score(Pass pass, const Tensor& my_normed) const;
    // Fills the micro-batch's scores, and `dnormed` if that is present.
    void run_chunks(const Pass& pass, const Tensor& normed, const Tensor& dnormed, const Tensor& weights) const;
    void cross_entropy(const Pass& pass, const CrossEntropy& op) const;

    Scope scope_;
    Norm norm_;
    int64_t first_id_;
    Linear output_;
};

}  // namespace titanite
