// The cases of elementwise.h and activation.h, where no element depends on its neighbours.
#include "kernels/bench/cases/common.h"
#include "kernels/elementwise.h"

namespace titanite::bench {

void Cases::zero(int64_t count) {
    declare("zero", std::to_string(count), [=](Operands& in) { return Call(Zero{in.output(count, 1, flat)}, exact); });
}

void Cases::copy(int64_t rows, int64_t width, bool from_fp32, bool to_fp32) {
    const std::string sizes = shape(rows, width) + when(from_fp32, ", from fp32") + when(to_fp32, ", to fp32");
    declare("copy", sizes, [=](Operands& in) {
        // Naming the type makes the reference round as well, so the two must agree in every bit.
        const auto form = [&](bool fp32) { return Form{fp32 ? DType::fp32 : in.dtype(), width == 1}; };
        return Call(Copy{in.output(rows, width, form(to_fp32)), in.input(rows, width, form(from_fp32))}, exact);
    });
}

void Cases::add(int64_t rows, int64_t width, bool in_place) {
    declare("add", shape(rows, width) + when(in_place, ", in place"), [=](Operands& in) {
        const Tensor a = in.input(rows, width);
        return Call(Add{in_place ? a : in.output(rows, width), a, in.input(rows, width)});
    });
}

void Cases::sum_parts(int64_t parts, int64_t rows, int64_t width) {
    declare("sum_parts", fmt::format("{} of {}", parts, shape(rows, width)), [=](Operands& in) {
        return Call(SumParts{in.output(rows, width, flat), in.input(parts * rows, width, flat)});
    });
}

void Cases::add_row_sum(int64_t rows, int64_t width) {
    declare("add_row_sum", shape(rows, width), [=](Operands& in) {
        return Call(AddRowSum{in.input(width, 1, vector_fp32), in.input(rows, width)}, sum_of(rows));
    });
}

void Cases::swiglu(int64_t rows, int64_t width, double deviation) {
    declare("swiglu", shape(rows, width), [=](Operands& in) {
        return Call(SwigluForward{in.output(rows, width), in.input(rows, 2 * width, {}, deviation)});
    });
    declare("swiglu_backward", shape(rows, width), [=](Operands& in) {
        return Call(SwigluBackward{in.output(rows, 2 * width), in.input(rows, width),
                                   in.input(rows, 2 * width, {}, deviation)});
    });
}

void Cases::gelu(int64_t rows, int64_t width, Gelu form, bool in_place, double deviation) {
    const std::string sizes = shape(rows, width) + (form == Gelu::erf ? ", erf" : ", tanh");
    declare("gelu", sizes, [=](Operands& in) {
        return Call(GeluForward{in.output(rows, width), in.input(rows, width, {}, deviation), form});
    });
    declare("gelu_backward", sizes + when(in_place, ", in place"), [=](Operands& in) {
        const Tensor dy = in.input(rows, width);
        return Call(
            GeluBackward{in_place ? dy : in.output(rows, width), dy, in.input(rows, width, {}, deviation), form});
    });
}

}  // namespace titanite::bench
