// The decoder's RMSNorm and the ViT's LayerNorm. kernels/norm.h derives their backward.
#pragma once

#include "kernels/norm.h"
#include "model/layers/scope.h"

namespace titanite {

class Norm {
public:
    static Norm rms(const Scope& scope, int64_t width, float eps) { return {scope.ones(width), nullptr, eps}; }
    static Norm layer(const Scope& scope, int64_t width) {
        return {scope.ones(width), &scope.zeros({scope.bias(width)}), 1e-6F};
    }

    Tensor forward(const Pass& pass, const Tensor& x) const { return add_and_forward(pass, x, {}); }

    // x += residual, and then the norm of that.
    Tensor add_and_forward(const Pass& pass, const Tensor& x, const Tensor& residual) const {
        Tensor y = pass.empty(x.rows(), x.columns());
        pass.run(NormForward{y, x, residual, weight_.weight(), weight_of(bias_), eps_});
        return y;
    }

    // `dskip` is the gradient that reaches x along the residual stream. It is added to the result.
    Tensor backward(const Pass& pass, const Tensor& x, const Tensor& dy, const Tensor& dskip = {}) const {
        Tensor dx = pass.empty(x.rows(), x.columns());
        pass.run(NormBackward{dx, gradient_of(pass, &weight_), gradient_of(pass, bias_), dy, dskip, x, weight_.weight(),
                              eps_});
        return dx;
    }

private:
    Norm(const Param& weight, const Param* bias, float eps) : weight_(weight), bias_(bias), eps_(eps) {}

    const Param& weight_;
    const Param* bias_;
    float eps_;
};

}  // namespace titanite
