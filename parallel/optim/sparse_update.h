// Adagrad for a sparse buffer: see SparseKind. Only the rows that the step has looked up are touched, and each of them
// once, with the sum of its gradients over all bags, micro-batches and ranks.
//
// It takes two passes, since the gradient's norm must be known before anything changes. Each adds up the rows'
// gradients anew, which is quicker than writing them down.
#pragma once

#include "kernels/bags.h"
#include "parallel/optim/state.h"

namespace titanite {

class SparseUpdate {
public:
    static ShardState make_state(ParamBuffer& buffer);

    // Takes the buffer's gradient. If this rank counts it in the norm, `total` gets the sum of its squares.
    SparseUpdate(const ShardState& state, const Tensor& total);

    void apply(double lr, double eps, const Tensor& clip);

private:
    void sum_over_copies();

    const ShardState& state_;
    ParamBuffer& buffer_;
    Group& tower_;
    RowGradients gradient_;
    Tensor squares_;  // of each row
    Pending summing_squares_;
};

}  // namespace titanite
