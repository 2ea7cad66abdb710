// y = x wᵀ + b
#pragma once

#include "kernels/elementwise.h"
#include "kernels/matmul.h"
#include "model/scope.h"
#include "parallel/split.h"

namespace titanite {

class Linear {
public:
    explicit Linear(const Param& weight, const Param* bias = nullptr) : weight_(weight), bias_(bias) {}
    Linear(const Scope& scope, int64_t out, int64_t in, bool with_bias)
        : weight_(scope.random({scope.weight({out, in})})),
          bias_(with_bias ? &scope.zeros({scope.bias(out)}) : nullptr) {}

    // Under tensor parallelism, this rank's share of the outputs.
    static Linear some_outputs(const Scope& scope, int64_t out, int64_t in, bool with_bias) {
        const Extent mine = share_of(out, scope.tp());
        const Param& weight = scope.split().random({scope.weight({out, in}).only_rows(mine)});
        return Linear(weight, with_bias ? &scope.split().zeros({scope.bias(out).only_rows(mine)}) : nullptr);
    }

    int64_t outputs() const { return weight_.rows; }

    Tensor forward(const Pass& pass, const Tensor& x) const {
        return forward_into(pass, pass.empty(x.rows(), outputs()), x);
    }

    Tensor forward_into(const Pass& pass, Tensor y, const Tensor& x) const {
        pass.run(Matmul{y, x, weight_.weight(), Product::a_bt, weight_of(bias_)});
        return y;
    }

    // dx = dy w
    Tensor backward(const Pass& pass, const Tensor& x, const Tensor& dy) const {
        Tensor dx = pass.empty(x.rows(), x.columns());
        pass.run(Matmul{dx, dy, weight_.weight(), Product::a_b});
        add_gradients(pass, x, dy);
        return dx;
    }

    // dw += dyᵀ x, and db += the sum of dy's rows
    void add_gradients(const Pass& pass, const Tensor& x, const Tensor& dy) const {
        pass.now_or_later([=, &weight = weight_, &device = pass.device] {
            device.run(Matmul{weight.gradient(), dy, x, Product::at_b});
        });
        if (bias_ != nullptr) pass.run(AddRowSum{bias_->gradient(), dy});
    }

private:
    const Param& weight_;
    const Param* bias_;
};

// A Linear whose inputs are split among the ranks, so that each makes one term of every output. The terms are summed as
// the rows are shared out again. Only the last rank's term, which is never empty, has the bias.
class SummedLinear {
public:
    SummedLinear(const Scope& scope, int64_t out, int64_t in, Extent my_inputs, bool with_bias)
        : weight_(scope.split().random({scope.weight({out, in}).only_columns(my_inputs)})),
          bias_(with_bias ? &scope.zeros({scope.bias(out)}) : nullptr) {}

    Tensor forward(const Pass& pass, const Split& tp, const Tensor& x) const {
        return tp.reduce_scatter(
            Linear(weight_, tp.group->index() == tp.group->size() - 1 ? bias_ : nullptr).forward(pass, x));
    }

    Tensor backward(const Pass& pass, const Split& tp, const Tensor& x, const Tensor& dy) const {
        if (bias_ != nullptr) pass.run(AddRowSum{bias_->gradient(), dy});
        return Linear(weight_).backward(pass, x, tp.all_gather(dy));
    }

private:
    const Param& weight_;
    const Param* bias_;
};

}  // namespace titanite
