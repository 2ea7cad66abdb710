// The part of a layer through which tokens see each other: attention, or a delta net.
#pragma once

#include "parallel/block.h"

namespace titanite {

// x and the result are this rank's tokens. The backward is given x again, so that the caller can recompute it.
class TokenMixer {
public:
    virtual ~TokenMixer() = default;
    virtual Tensor forward(const Pass& pass, std::any& saved, const Tensor& x) const = 0;
    virtual Tensor backward(const Pass& pass, const std::any& saved, const Tensor& x, const Tensor& dy) const = 0;
};

}  // namespace titanite
