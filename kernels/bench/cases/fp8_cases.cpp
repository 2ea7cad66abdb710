// The cases of fp8.h.
#include "kernels/bench/cases/common.h"
#include "kernels/fp8.h"

namespace titanite::bench {
namespace {

constexpr Form always_bf16{DType::bf16};
constexpr Form fp8_bytes{DType::uint8, true, false};

// Another sigmoid can tip a rounding to bf16, and so amax and the scale. A byte then moves to the next FP8 number.
constexpr Tolerance after_swiglu{.fp32_roundings = 0x1p17, .least_typical = 0, .fp8_steps = 1};

Fp8Matrix fp8_output(Operands& in, Fp8Format format, int64_t rows, int64_t columns, bool values, bool transposed) {
    const int64_t down = Fp8Matrix::padded(rows);
    const int64_t across = Fp8Matrix::padded(columns);
    return {format,
            rows,
            columns,
            values ? in.output(down, across, fp8_bytes) : Tensor(),
            transposed ? in.output(across, down, fp8_bytes) : Tensor(),
            in.output(1, 1, vector_fp32)};
}

// Whole numbers from -3 to 3. The tensor cores keep only about 14 bits of a sum of FP8 products, and these need fewer.
Fp8Matrix fp8_input(Operands& in, Fp8Format format, int64_t rows, int64_t columns, float scale) {
    const Values sizes = format == Fp8Format::e4m3 ? Values{0, 0x38, 0x40, 0x44} : Values{0, 0x3c, 0x40, 0x42};
    const Random random = in.random();
    const int64_t down = Fp8Matrix::padded(rows);
    const int64_t across = Fp8Matrix::padded(columns);
    const auto byte = [&](int64_t i) { return sizes[random.bits(i) % 4] + random.bits(i) / 4 % 2 * 0x80; };
    return {format,  rows,
            columns, in.given(down, across, fp8_bytes, tabulate(std::min<int64_t>(down * across, 65521), byte)),
            {},      in.given(1, 1, vector_fp32, {scale})};
}

}  // namespace

void Cases::fp8_linear(int64_t rows, int64_t inputs, int64_t outputs, bool bias) {
    using enum Fp8Format;
    const auto cast = [&](const char* name, Fp8Format format, int64_t height, int64_t width, bool values,
                          bool transposed) {
        declare("fp8_cast", name + shape(height, width), [=](Operands& in) {
            return Call(Fp8Cast{fp8_output(in, format, height, width, values, transposed),
                                in.input(height, width, always_bf16)},
                        exact);
        });
    };
    cast("x: ", e4m3, rows, inputs, true, false);
    cast("w transposed: ", e4m3, outputs, inputs, false, true);
    cast("dy, both ways: ", e5m2, rows, outputs, true, true);

    const std::string sizes = fmt::format("{} x {} -> {}", rows, inputs, outputs);
    declare("fp8_matmul", "y: " + sizes + when(bias, ", bias"), [=](Operands& in) {
        Tolerance tolerance = sum_of(inputs);
        if (bias) tolerance.bf16_roundings = 2;  // a library may round the matmul before it adds the bias
        return Call(Fp8Matmul{in.output(rows, outputs), fp8_input(in, e4m3, rows, inputs, 0.3F),
                              fp8_input(in, e4m3, outputs, inputs, 0.7F),
                              bias ? in.input(outputs, 1, vector, std::sqrt(inputs)) : Tensor()},
                    tolerance);
    });
    declare("fp8_matmul", "dx: " + sizes, [=](Operands& in) {
        return Call(Fp8Matmul{in.output(rows, inputs), fp8_input(in, e5m2, rows, outputs, 0.3F),
                              fp8_input(in, e4m3, inputs, outputs, 0.7F)},
                    sum_of(outputs));
    });
    for (const bool add : {false, true}) {
        declare("fp8_matmul", (add ? "dw +=: " : "dw: ") + sizes, [=](Operands& in) {
            const Tensor dw = add ? in.input(outputs, inputs, matrix_fp32) : in.output(outputs, inputs, matrix_fp32);
            return Call(
                Fp8Matmul{
                    dw, fp8_input(in, e5m2, outputs, rows, 0.3F), fp8_input(in, e4m3, inputs, rows, 0.7F), {}, add},
                sum_of(rows));
        });
    }
}

void Cases::fp8_swiglu(int64_t rows, int64_t width) {
    if (width % 8 != 0) return;
    declare("fp8_swiglu", shape(rows, width), [=](Operands& in) {
        return Call(Fp8Swiglu{fp8_output(in, Fp8Format::e4m3, rows, width, true, true),
                              in.input(rows, 2 * width, always_bf16, 3)},
                    after_swiglu);
    });
    declare("fp8_swiglu_backward", shape(rows, width), [=](Operands& in) {
        return Call(Fp8SwigluBackward{fp8_output(in, Fp8Format::e5m2, rows, 2 * width, true, true),
                                      in.input(rows, width, always_bf16), in.input(rows, 2 * width, always_bf16, 3)},
                    after_swiglu);
    });
}

}  // namespace titanite::bench
