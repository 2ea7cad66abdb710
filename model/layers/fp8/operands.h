// A linear layer's three matmuls under --fp8. Each must be of the form a bᵀ (kernels/fp8.h):
//
//     y = x wᵀ        dx = dy (wᵀ)ᵀ        dw = dyᵀ (xᵀ)ᵀ
//
// So x, w and dy are each needed once as they are and once transposed. x and w are e4m3, and dy is e5m2. The results,
// the stored weights and all that travels between ranks keep their types. A scale is that of the tensor at hand: one
// micro-batch's rows, and under tensor parallelism one rank's columns.
#pragma once

#include "kernels/fp8.h"
#include "parallel/block.h"

namespace titanite::fp8 {

// Which of a matrix's two forms to make.
struct Forms {
    bool values = false;
    bool transposed = false;
};

inline Fp8Matrix empty(Device& device, Fp8Format format, int64_t rows, int64_t columns, Forms forms) {
    const auto bytes = [&](bool wanted, int64_t down, int64_t across) {
        return wanted ? device.empty(DType::uint8, Fp8Matrix::padded(down), Fp8Matrix::padded(across)) : Tensor();
    };
    return {format,
            rows,
            columns,
            bytes(forms.values, rows, columns),
            bytes(forms.transposed, columns, rows),
            device.empty(DType::fp32, 1)};
}

inline Fp8Matrix cast(Device& device, const Tensor& x, Forms forms, Fp8Format format = Fp8Format::e4m3) {
    Fp8Matrix out = empty(device, format, x.rows(), x.columns(), forms);
    device.run(Fp8Cast{out, x});
    return out;
}

inline Fp8Matrix values_of(Device& device, const Tensor& x) { return cast(device, x, {.values = true}); }
inline Fp8Matrix transpose_of(Device& device, const Tensor& x) { return cast(device, x, {.transposed = true}).t(); }

inline void forward(Device& device, const Tensor& y, const Fp8Matrix& x, const Tensor& w, const Tensor& bias = {}) {
    device.run(Fp8Matmul{y, x, values_of(device, w), bias});
}

// dx = dy w, or with `add` dx += that. Returns dyᵀ, if dy has it.
inline Fp8Matrix input_gradient(Device& device, const Tensor& dx, const Fp8Matrix& dy, const Tensor& w,
                                bool add = false) {
    device.run(Fp8Matmul{.out = dx, .a = dy, .b = transpose_of(device, w), .add = add});
    return dy.t();
}

// dw += dyᵀ x
inline void add_weight_gradient(const Pass& pass, const Param& weight, const Fp8Matrix& x_t, const Fp8Matrix& dy_t) {
    pass.now_or_later([x_t, dy_t, &weight, &device = pass.device] {
        const auto [dw, add] = weight.gradient_to_write();
        device.run(Fp8Matmul{.out = dw, .a = dy_t, .b = x_t, .add = add});
    });
}

// dy, for the matmuls of this weight's backward pass.
inline Fp8Matrix gradient_for(const Param& weight, Device& device, const Tensor& dy) {
    return cast(device, dy, {.values = true, .transposed = weight.learns()}, Fp8Format::e5m2);
}

}  // namespace titanite::fp8
