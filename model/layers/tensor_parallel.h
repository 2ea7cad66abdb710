// Megatron's two linear layers, with sequence parallelism. Attention and the MLP each open with the first and close
// with the second. Between them a rank has all the tokens and some of the columns, and elsewhere some of the tokens.
//
//                 forward                         backward
//     column      y = all_gather(x) wᵀ            dx = reduce_scatter(dy w)      dw = dyᵀ all_gather(x)
//     row         y = reduce_scatter(x wᵀ)        dx = all_gather(dy) w          dw = all_gather(dy)ᵀ x
//
// Only a norm lies between a reduce-scatter and the next all-gather, so the micro-batch's other half must hide both
// (parallel/interleaving.h). It therefore also yields between its two matmuls, and the first half has a head start:
//
//     first half     norm            matmul 1            matmul 2              norm
//     second half         matmul 2              norm                matmul 1
//     traffic             first's    second's            second's   first's
//                         gather     scatter             gather     scatter
#pragma once

#include "model/layers/linear.h"
#include "parallel/split.h"

namespace titanite {

inline void yield_between_matmuls(const Pass& pass, const Split& tp) {
    if (tp.group->size() > 1) pass.interleaving.yield();
}

// Linears that read the same input, with their outputs side by side. A rank has some outputs of each.
class ColumnParallelLinear {
public:
    explicit ColumnParallelLinear(Linear first) { append(std::move(first)); }

    void append(Linear linear) {
        parts_.push_back({std::move(linear), outputs_});
        outputs_ += parts_.back().linear.outputs();
    }

    // Of y and dy. A narrow part must not spoil the alignment that the others need for the tensor cores' full speed.
    int64_t row_stride() const { return parts_.size() > 1 ? round_up(outputs_, 16) : outputs_; }

    Tensor forward(const Pass& pass, const Split& tp, const Tensor& my_x) const {
        const Tensor x = pass.await(tp.all_gather(my_x));
        Tensor y = pass.empty(x.rows(), row_stride()).slice_columns(0, outputs_);
        for (const Part& part : parts_) part.linear.forward_into(pass, part.columns_of(y), x);
        return y;
    }

    // To save memory, x is gathered again. The caller starts that early, and dx is summed while dw is worked out.
    Tensor backward(const Pass& pass, const Split& tp, Arriving x, const Tensor& dy) const {
        yield_between_matmuls(pass, tp);
        Tensor term = pass.skips_dx ? Tensor() : tp.empty(pass.dtype, x.tensor.columns());
        std::vector<Leftovers> left;
        for (const Part& part : parts_)
            left.push_back(part.linear.input_gradient(pass, term, part.columns_of(dy), /*add=*/!left.empty()));
        Arriving dx = term ? tp.reduce_scatter(std::exchange(term, {})) : Arriving();

        Tensor all_x = x.wait();
        for (size_t i = 0; i < parts_.size(); i++)
            parts_[i].linear.add_gradients(pass, all_x, parts_[i].columns_of(dy), left[i]);
        all_x = {};
        return pass.await(std::move(dx));
    }

private:
    struct Part {
        Linear linear;
        int64_t first_output;

        Tensor columns_of(const Tensor& y) const { return y.slice_columns(first_output, linear.outputs()); }
    };

    std::vector<Part> parts_;
    int64_t outputs_ = 0;
};

// A rank has some of the inputs, and so makes one term of every output. Only the last rank's term, which is never
// empty, has the bias.
class RowParallelLinear {
public:
    RowParallelLinear(const Scope& scope, int64_t out, int64_t in, Extent my_inputs, bool with_bias)
        : term_(scope, {scope.weight({out, in}).only_columns(my_inputs)}, SplitBy::inputs),
          bias_(with_bias ? &scope.zeros({scope.bias(out)}) : nullptr) {}

    Tensor forward(const Pass& pass, const Split& tp, const Tensor& x) const {
        yield_between_matmuls(pass, tp);
        const Param* bias = tp.group->index() == tp.group->size() - 1 ? bias_ : nullptr;
        return pass.await(tp.reduce_scatter(term_.forward_into(pass, tp.empty(pass.dtype, term_.outputs()), x, bias)));
    }

    Tensor backward(const Pass& pass, const Split& tp, const Tensor& x, const Tensor& dy) const {
        if (bias_ != nullptr && bias_->learns()) pass.run(AddRowSum{bias_->gradient(), dy});
        return term_.backward(pass, x, pass.await(tp.all_gather(dy)));
    }

private:
    Linear term_;
    const Param* bias_;
};

}  // namespace titanite
