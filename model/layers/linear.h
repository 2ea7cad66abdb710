// y = x wᵀ + b
//
// y[t, o] is b[o] + the sum over i of x[t, i] w[o, i]. An element's gradient is the sum, over the outputs in which it
// occurs, of dy times the other factor:  dx = dy w,  dw = dyᵀ x,  db = the sum of dy's rows.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/matmul.h"
#include "model/layers/lora.h"
#include "parallel/split.h"

namespace titanite {

class Linear {
public:
    explicit Linear(const Param& weight, const Param* bias = nullptr) : weight_(weight), bias_(bias) {}

    // Declares the matrix, of which this rank has these pieces, and any adapters that the run gives it.
    Linear(const Scope& scope, std::vector<Piece> pieces, SplitBy split, const Param* bias = nullptr)
        : weight_((split == SplitBy::nothing ? scope : scope.split()).random(std::move(pieces))),
          bias_(bias),
          lora_(scope, weight_, split) {}

    // Under tensor parallelism, this rank's share of the outputs: Megatron's ColumnParallelLinear.
    static Linear some_outputs(const Scope& scope, int64_t out, int64_t in, bool with_bias) {
        const Extent mine = share_of(out, scope.tp());
        const Param* bias = with_bias ? &scope.split().zeros({scope.bias(out).only_rows(mine)}) : nullptr;
        return {scope, {scope.weight({out, in}).only_rows(mine)}, SplitBy::outputs, bias};
    }

    int64_t outputs() const { return weight_.rows; }

    Tensor forward(const Pass& pass, const Tensor& x) const {
        return forward_into(pass, pass.empty(x.rows(), outputs()), x);
    }

    Tensor forward_into(const Pass& pass, Tensor y, const Tensor& x) const { return forward_into(pass, y, x, bias_); }

    // With a bias whose gradient is the caller's business.
    Tensor forward_into(const Pass& pass, Tensor y, const Tensor& x, const Param* bias) const {
        pass.run(Matmul{y, x, weight_.weight(), Product::a_bt, weight_of(bias)});
        lora_.forward(pass, y, x);
        return y;
    }

    // dx = dy w
    Tensor backward(const Pass& pass, const Tensor& x, const Tensor& dy) const {
        Tensor dx = pass.empty(x.rows(), x.columns());
        pass.run(Matmul{dx, dy, weight_.weight(), Product::a_b});
        lora_.backward(pass, dx, x, dy);
        add_gradients(pass, x, dy);
        return dx;
    }

    // dw += dyᵀ x, and db += the sum of dy's rows
    void add_gradients(const Pass& pass, const Tensor& x, const Tensor& dy) const {
        if (!weight_.learns()) return;
        pass.now_or_later([=, &weight = weight_, &device = pass.device] {
            device.run(Matmul{weight.gradient(), dy, x, Product::at_b, {}, 1, true});
        });
        if (bias_ != nullptr) pass.run(AddRowSum{bias_->gradient(), dy});
    }

private:
    const Param& weight_;
    const Param* bias_;
    Lora lora_;
};

// A Linear whose inputs are split among the ranks, so that each makes one term of every output. The terms are summed as
// the rows are shared out again. Only the last rank's term, which is never empty, has the bias. This is
// Megatron's RowParallelLinear.
class SummedLinear {
public:
    SummedLinear(const Scope& scope, int64_t out, int64_t in, Extent my_inputs, bool with_bias)
        : term_(scope, {scope.weight({out, in}).only_columns(my_inputs)}, SplitBy::inputs),
          bias_(with_bias ? &scope.zeros({scope.bias(out)}) : nullptr) {}

    Tensor forward(const Pass& pass, const Split& tp, const Tensor& x) const {
        const Param* bias = tp.group->index() == tp.group->size() - 1 ? bias_ : nullptr;
        return tp.reduce_scatter(term_.forward_into(pass, pass.empty(x.rows(), term_.outputs()), x, bias));
    }

    Tensor backward(const Pass& pass, const Split& tp, const Tensor& x, const Tensor& dy) const {
        if (bias_ != nullptr && bias_->learns()) pass.run(AddRowSum{bias_->gradient(), dy});
        return term_.backward(pass, x, tp.all_gather(dy));
    }

private:
    Linear term_;
    const Param* bias_;
};

}  // namespace titanite
