// y = x wᵀ + b
#pragma once

#include "kernels/elementwise.h"
#include "kernels/matmul.h"
#include "model/scope.h"

namespace titanite {

class Linear {
public:
    explicit Linear(const Param& weight, const Param* bias = nullptr) : weight_(weight), bias_(bias) {}
    Linear(const Scope& scope, int64_t out, int64_t in, bool with_bias)
        : weight_(scope.random({scope.weight({out, in})})), bias_(with_bias ? &scope.bias(out) : nullptr) {}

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
        pass.run(Matmul{weight_.gradient(), dy, x, Product::at_b});
        if (bias_ != nullptr) pass.run(AddRowSum{bias_->gradient(), dy});
    }

private:
    const Param& weight_;
    const Param* bias_;
};

}  // namespace titanite
