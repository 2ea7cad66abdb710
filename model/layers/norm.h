// The decoder's RMSNorm and the ViT's LayerNorm. kernels/norm.h derives their backward.
#pragma once

#include "kernels/norm.h"
#include "model/config/config.h"
#include "model/layers/scope.h"

namespace titanite {

// A zero-centred norm multiplies by 1 + weight. Keeping that sum instead would change its rounding and its start.
inline float norm_offset(const DecoderConfig& config) { return config.zero_centred_norms ? 1 : 0; }
inline const Param& norm_weight(const Scope& scope, const DecoderConfig& config, int64_t size) {
    return scope.add({scope.weight({size})}, {.mean = 1 - norm_offset(config)});
}

class Norm {
public:
    static Norm rms(const Scope& scope, const DecoderConfig& config) {
        return {norm_weight(scope, config, config.width), nullptr, config.norm_eps, norm_offset(config)};
    }
    static Norm layer(const Scope& scope, int64_t width) {
        return {scope.ones(width), &scope.zeros({scope.bias(width)}), 1e-6F, 0};
    }

    bool learns() const { return weight_.learns(); }

    Tensor forward(const Pass& pass, const Tensor& x) const { return add_and_forward(pass, x, {}); }

    // x += residual, and then the norm of that.
    Tensor add_and_forward(const Pass& pass, const Tensor& x, const Tensor& residual) const {
        Tensor y = pass.empty(x.rows(), x.columns());
        pass.run(NormForward{y, x, residual, weight_.weight(), weight_of(bias_), eps_, offset_});
        return y;
    }

    // `dskip` is the gradient that reaches x along the residual stream. It is added to the result.
    Tensor backward(const Pass& pass, const Tensor& x, const Tensor& dy, const Tensor& dskip = {}) const {
        Tensor dx = pass.empty(x.rows(), x.columns());
        pass.run(NormBackward{dx, gradient_of(pass, &weight_), gradient_of(pass, bias_), dy, dskip, x, weight_.weight(),
                              eps_, offset_});
        return dx;
    }

private:
    Norm(const Param& weight, const Param* bias, float eps, float offset)
        : weight_(weight), bias_(bias), eps_(eps), offset_(offset) {}

    const Param& weight_;
    const Param* bias_;
    float eps_;
    float offset_;
};

}  // namespace titanite
