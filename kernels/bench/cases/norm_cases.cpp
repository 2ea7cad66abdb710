// The cases of norm.h, and of rope.h, which has the norms of q and k.
#include "kernels/bench/cases/common.h"
#include "kernels/norm.h"
#include "kernels/rope.h"

namespace titanite::bench {
namespace {

Tensor norm_weight(Operands& in, int64_t width) { return in.input(width, 1, vector, 0.25, 1); }

}  // namespace

void Cases::norm(int64_t rows, int64_t width, bool bias, bool residual, float offset) {
    const std::string sizes =
        shape(rows, width) + when(bias, ", bias") + when(residual, ", residual") + when(offset != 0, ", zero-centred");
    declare("norm", sizes, [=](Operands& in) {
        return Call(NormForward{in.output(rows, width), in.input(rows, width, {}, 2, 0.5),
                                residual ? in.input(rows, width) : Tensor(), norm_weight(in, width),
                                bias ? in.input(width, 1, vector) : Tensor(), eps, offset},
                    {.bf16_roundings = residual ? 4.0 : 0});  // the sum is rounded before it is normalised
    });
    declare("norm_backward", sizes, [=](Operands& in) {
        return Call(NormBackward{in.output(rows, width), in.input(width, 1, vector_fp32),
                                 bias ? in.input(width, 1, vector_fp32) : Tensor(), in.input(rows, width),
                                 residual ? in.input(rows, width) : Tensor(), in.input(rows, width, {}, 2, 0.5),
                                 norm_weight(in, width), eps, offset},
                    {sum_of(rows).fp32_roundings});
    });
}

void Cases::rope_table(int64_t rows, int64_t head_size, int64_t axes) {
    declare("rope_table", shape(rows, head_size) + fmt::format(", {} axes", axes), [=](Operands& in) {
        const int64_t pairs = head_size / 2;
        const Random random = in.random();
        // Angles of many turns, at which the GPU's quick sine is wrong.
        const auto position = [&](int64_t i) { return random.bits(i) % (i % 2 == 0 ? 262144 : 64); };
        const auto frequency = [&](int64_t j) { return std::pow(5e6, -1.0 * j / pairs); };
        return Call(RopeTable{in.output(rows, head_size, flat_fp32),
                              in.given(rows, axes, indices, tabulate(rows * axes, position)),
                              in.given(pairs, 1, vector_fp32, tabulate(pairs, frequency)),
                              in.given(pairs, 1, vector_int32, shuffled(random, axes))});
    });
}

void Cases::rope(int64_t rows, Heads heads, bool with_norm, int64_t unturned, float offset) {
    const int64_t d = heads.size;
    const int64_t width = (heads.query + heads.key) * d;
    const std::string sizes =
        fmt::format("{} x ({} + {}) x {}{}", rows, heads.query, heads.key, d, when(with_norm, ", norm")) +
        when(unturned > 0, ", partial");
    const auto weight = [=](Operands& in) { return with_norm ? norm_weight(in, d) : Tensor(); };
    declare("rope", sizes, [=](Operands& in) {
        return Call(RopeForward{in.output(rows, width), in.input(rows, width, {}, 2),
                                in.input(rows, d - unturned, flat_fp32, 0.7), weight(in), weight(in), heads.query, eps,
                                unturned, offset});
    });
    declare("rope_backward", sizes, [=](Operands& in) {
        const auto gradient = [&] { return with_norm ? in.input(d, 1, vector_fp32) : Tensor(); };
        return Call(RopeBackward{in.input(rows, width), gradient(), gradient(), in.input(rows, width, {}, 2),
                                 in.input(rows, d - unturned, flat_fp32, 0.7), weight(in), weight(in), heads.query, eps,
                                 unturned, offset},
                    {sum_of(rows * heads.query).fp32_roundings});
    });
}

}  // namespace titanite::bench
