// Orthogonalizing matrices with nothing but matmuls.
//
// If x = U S Vᵀ, then (a I + b x xᵀ + c (x xᵀ)²) x = U (a S + b S³ + c S⁵) Vᵀ: the singular vectors stay, and each
// singular value goes through a polynomial. Five rounds of Muon's take nearly all of (0, 1] to between 0.7 and 1.2.
#pragma once

#include "kernels/device.h"

namespace titanite {

// In place, and in x's type. x is `count` matrices, one below the other.
void orthogonalize(Device& device, const Tensor& x, int64_t count);

}  // namespace titanite
