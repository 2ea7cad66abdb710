// The part of a layer that works on each token alone.
//
//     before = x w1ᵀ        dx = dbefore w1
//     after = f(before)     dbefore = f'(dafter)        kernels/activation.h
//     y = after w2ᵀ         dafter = dy w2
//
// The right column is the backward pass, read from the bottom up. Tensor parallelism is Megatron's: w1 is split by its
// outputs and w2 by its inputs, so a rank has its own columns of `before` and `after`, and f needs no other rank's.
// It makes one term of y, and likewise one of dx. tensor_parallel.h gathers the tokens and sums the terms.
#pragma once

#include "kernels/activation.h"
#include "model/layers/tensor_parallel.h"

namespace titanite {

// x and the result are this rank's rows of `tp`. The backward is given x again, so that the caller can recompute it.
class FeedForward {
public:
    virtual ~FeedForward() = default;
    virtual Tensor forward(const Pass& pass, const Split& tp, std::any& saved, const Tensor& x) const = 0;
    virtual Tensor backward(const Pass& pass, const Split& tp, const std::any& saved, const Tensor& x,
                            const Tensor& dy) const = 0;
};

// SwiGLU, in the decoder: down(silu(gate(x)) * up(x)). gate and up are one matmul.
class SwigluMlp final : public FeedForward {
public:
    SwigluMlp(const Scope& scope, int64_t width, int64_t inner);
    Tensor forward(const Pass& pass, const Split& tp, std::any& saved, const Tensor& x) const override;
    Tensor backward(const Pass& pass, const Split& tp, const std::any& saved, const Tensor& x,
                    const Tensor& dy) const override;

private:
    ColumnParallelLinear gate_up_;
    RowParallelLinear down_;
};

// fc2(gelu(fc1(x))), in the ViT and its mergers
class GeluMlp final : public FeedForward {
public:
    GeluMlp(const Scope& scope, int64_t in, int64_t inner, int64_t out, Gelu form);
    Tensor forward(const Pass& pass, const Split& tp, std::any& saved, const Tensor& x) const override;
    Tensor backward(const Pass& pass, const Split& tp, const std::any& saved, const Tensor& x,
                    const Tensor& dy) const override;

private:
    Tensor gelu(const Pass& pass, const Tensor& x) const;

    ColumnParallelLinear fc1_;
    RowParallelLinear fc2_;
    Gelu form_;
};

}  // namespace titanite
