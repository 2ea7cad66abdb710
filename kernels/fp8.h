// Matmuls of 8-bit floats, which tensor cores multiply at twice the rate of bf16.
//
// Eight bits have little range, so a tensor is first scaled to fill it. With amax its largest magnitude,
//     values = round(x * largest / amax)        scale = amax / largest        x ≈ values * scale
// This is torchao's tensorwise recipe, and Transformer Engine's current scaling.
//
// The tensor cores multiply FP8 only as a bᵀ, in rows of whole 16 bytes. So a matrix may also be kept transposed, and
// both its sizes are padded with zeros, which add nothing to a sum.
#pragma once

#include "core/extent.h"
#include "kernels/op.h"

namespace titanite {

constexpr int first_architecture_with_fp8 = 89;

// Named for the bits of exponent and mantissa. Gradients need the second's range more than the first's precision.
enum class Fp8Format { e4m3, e5m2 };

constexpr float largest_of(Fp8Format format) { return format == Fp8Format::e4m3 ? 448 : 57344; }

// What a tensor is multiplied by before it is rounded. If it holds an infinity, that becomes a NaN.
constexpr float fp8_factor(float amax, Fp8Format format) { return largest_of(format) / std::max(amax, 1e-12F); }

struct Fp8Matrix {
    static constexpr int64_t padded(int64_t size) { return round_up(size, 16); }

    // This lets go of `values`.
    Fp8Matrix t() const { return {format, columns, rows, transposed, {}, scale}; }

    bool has_shape(int64_t height, int64_t width) const {
        const auto holds = [](const Tensor& bytes, int64_t down, int64_t across) {
            return !bytes || (bytes.has_shape(padded(down), padded(across)) && bytes.contiguous());
        };
        return rows == height && columns == width && holds(values, rows, columns) && holds(transposed, columns, rows);
    }

    Fp8Format format = Fp8Format::e4m3;
    int64_t rows = 0;
    int64_t columns = 0;
    Tensor values;      // optional (padded rows, padded columns) uint8
    Tensor transposed;  // optional (padded columns, padded rows) uint8
    Tensor scale;       // (1) fp32
};

// No element can be rounded until all have been seen. So the next three read their inputs twice: first for amax.

// out = x
struct Fp8Cast {
    Fp8Matrix out;
    Tensor x;  // bf16

    OpInfo describe() const {
        EXPECT(out.has_shape(x.rows(), x.columns()) && x.dtype() == DType::bf16);
        return OpInfo{"fp8_cast", reads(x, x), writes(out.values, out.transposed, out.scale), 2 * x.size()}.in_launches(
            2);
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// These two give the bits of activation.h's operation followed by Fp8Cast, but their bf16 result is never stored.
// I must be a multiple of 8, and rows must start on multiples of 16 bytes.
struct Fp8Swiglu {
    Fp8Matrix out;   // (T, I) e4m3
    Tensor gate_up;  // (T, 2I) bf16

    OpInfo describe() const {
        EXPECT(out.has_shape(gate_up.rows(), gate_up.columns() / 2) && out.columns % 8 == 0);
        EXPECT(out.format == Fp8Format::e4m3);
        return OpInfo{"fp8_swiglu", reads(gate_up, gate_up), writes(out.values, out.transposed, out.scale),
                      6 * gate_up.size()}
            .in_launches(2);
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

struct Fp8SwigluBackward {
    Fp8Matrix dgate_up;  // (T, 2I) e5m2
    Tensor dy;           // (T, I) bf16
    Tensor gate_up;      // (T, 2I) bf16

    OpInfo describe() const {
        EXPECT(dgate_up.has_shape(dy.rows(), 2 * dy.columns()) && gate_up.has_shape(dy.rows(), 2 * dy.columns()));
        EXPECT(dgate_up.format == Fp8Format::e5m2 && dy.columns() % 8 == 0);
        return OpInfo{"fp8_swiglu_backward", reads(dy, gate_up, dy, gate_up),
                      writes(dgate_up.values, dgate_up.transposed, dgate_up.scale), 13 * gate_up.size()}
            .in_launches(2);
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// out = a bᵀ + bias, where a and b are not both e5m2
struct Fp8Matmul {
    static constexpr int64_t workspace_bytes = 32 << 20;  // cuBLASLt's

    Tensor out;        // (M, N), bf16 or fp32
    Fp8Matrix a;       // (M, K)
    Fp8Matrix b;       // (N, K)
    Tensor bias;       // optional (N), in the type of out
    bool add = false;  // out += instead

    // cuBLASLt wants aligned rows of out too. Any others are made in a padded copy.
    bool is_aligned() const {
        const auto start = [](const Tensor& tensor) { return reinterpret_cast<intptr_t>(tensor.address()); };
        return (out.columns() | out.stride() * size_of(out.dtype()) | start(out) | start(bias)) % 16 == 0;
    }

    OpInfo describe() const {
        EXPECT(a.values && a.has_shape(out.rows(), a.columns) && b.values && b.has_shape(out.columns(), a.columns));
        EXPECT(!bias || (bias.size() == out.columns() && bias.dtype() == out.dtype() && !add));
        const int64_t copy_bytes = (out.rows() + 1) * b.values.rows() * size_of(out.dtype()) + 2 * Arena::alignment;
        return {
            "fp8_matmul",
            add ? reads(a.values, a.scale, b.values, b.scale, out) : reads(a.values, a.scale, b.values, b.scale, bias),
            writes(out),
            2 * out.size() * a.columns,
            true,
            is_aligned() ? 0 : workspace_bytes + copy_bytes,
            is_aligned() ? 1 : (add || bias ? 3 : 2)};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
