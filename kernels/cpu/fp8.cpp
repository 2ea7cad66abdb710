// A CPU has no FP8, so these imitate it: the same roundings, and then an ordinary matmul. That is slower than bf16.
#include "kernels/fp8.h"

#include <cmath>

#include "kernels/activation.h"
#include "kernels/cpu/workspace.h"
#include "kernels/matmul.h"

namespace titanite {
namespace {

struct Encoding {
    explicit Encoding(Fp8Format format)
        : mantissa_bits(format == Fp8Format::e4m3 ? 3 : 2),
          bias(format == Fp8Format::e4m3 ? 7 : 15),
          largest(largest_of(format)) {}

    // To the nearest, ties to even. Adding a float whose last place is FP8's does that, and leaves a count of places.
    uint8_t encode(float x) const {
        const float size = std::min(std::abs(x), largest);
        const uint32_t least_exponent = 128 - bias;  // below it, places get no finer
        const uint32_t exponent = std::max(std::bit_cast<uint32_t>(size) >> 23, least_exponent);
        const uint32_t large = (exponent + 23 - mantissa_bits) << 23;
        const uint32_t places = std::bit_cast<uint32_t>(size + std::bit_cast<float>(large)) - large;
        const uint32_t sign = std::bit_cast<uint32_t>(x) >> 24 & 0x80;
        return std::isnan(x) ? 0x7f : sign | (((exponent - least_exponent) << mantissa_bits) + places);
    }

    float decode(int byte) const {
        const int exponent = std::max((byte & 0x7f) >> mantissa_bits, 1);
        const int places = (byte & 0x7f) - ((exponent - 1) << mantissa_bits);
        const float size = std::ldexp(static_cast<float>(places), exponent - bias - mantissa_bits);
        return size > largest ? NAN : byte < 0x80 ? size : -size;
    }

    int mantissa_bits;
    int bias;
    float largest;
};

float amax_of(const Tensor& x) {
    const cpu::Ranges ranges(x.rows(), x.columns());
    std::array<uint16_t, cpu::Ranges::most> parts{};
    cpu::parallel_for(ranges.size(), [&](int64_t range) {
        uint16_t most = 0;  // without their signs, floats are in the order of their bits
        for (int64_t t = ranges.first(range); t < ranges.end(range); t++) {
            const Bf16* row = x.row<Bf16>(t);
            for (int64_t i = 0; i < x.columns(); i++)
                most = std::max<uint16_t>(most, static_cast<uint16_t>(row[i]) & 0x7fff);
        }
        parts[range] = most;
    });
    return widen(static_cast<Bf16>(std::ranges::max(parts)));
}

// Every FP8 number is also a bf16 one.
Tensor decoded(cpu::Workspace& workspace, const Fp8Matrix& x, DType dtype) {
    Tensor wide = workspace.empty(dtype, x.rows, x.values.columns());
    with_float_type(dtype, [&]<class T>(T) {
        std::array<T, 256> table{};
        for (int byte = 0; byte < 256; byte++) table[byte] = narrow<T>(Encoding(x.format).decode(byte));
        cpu::parallel_rows(x.rows, wide.columns(), [&](int64_t row) {
            const uint8_t* bytes = x.values.row<uint8_t>(row);
            std::transform(bytes, bytes + wide.columns(), wide.row<T>(row), [&](uint8_t byte) { return table[byte]; });
        });
    });
    return wide;
}

}  // namespace

// A thread takes bands of 16 rows, which are whole 16 bytes of each row of the transpose.
void Fp8Cast::cpu() const {
    constexpr int64_t band = 16;
    constexpr int64_t piece = 256;
    const float factor = fp8_factor(amax_of(x), out.format);
    *out.scale.data<float>() = 1 / factor;
    const Encoding encoding(out.format);
    const int64_t width = Fp8Matrix::padded(x.columns());
    cpu::parallel_rows(divide_up(x.rows(), band), band * width, [&](int64_t index) {
        const int64_t top = index * band;
        for (int64_t left = 0; left < width; left += piece) {
            uint8_t bytes[band][piece] = {};
            const int64_t count = std::min(piece, x.columns() - left);
            for (int64_t r = 0; r < std::min(band, x.rows() - top); r++) {
                const Bf16* row = x.row<Bf16>(top + r) + left;
#pragma omp simd
                for (int64_t c = 0; c < count; c++) bytes[r][c] = encoding.encode(widen(row[c]) * factor);
            }
            for (int64_t r = 0; r < band && out.values; r++)
                std::copy_n(bytes[r], Fp8Matrix::padded(count), out.values.row<uint8_t>(top + r) + left);
            for (int64_t c = 0; c < Fp8Matrix::padded(count) && out.transposed; c++) {
                uint8_t* column = out.transposed.row<uint8_t>(left + c) + top;
                for (int64_t r = 0; r < band; r++) column[r] = bytes[r][c];
            }
        }
    });
}

void Fp8Swiglu::cpu() const {
    cpu::Workspace workspace(gate_up.bytes() / 2);
    const Tensor y = workspace.empty(DType::bf16, out.rows, out.columns);
    SwigluForward{y, gate_up}.cpu();
    Fp8Cast{out, y}.cpu();
}

void Fp8SwigluBackward::cpu() const {
    cpu::Workspace workspace(gate_up.bytes());
    const Tensor dx = workspace.empty(DType::bf16, gate_up.rows(), gate_up.columns());
    SwigluBackward{dx, dy, gate_up}.cpu();
    Fp8Cast{dgate_up, dx}.cpu();
}

void Fp8Matmul::cpu() const {
    const DType dtype = bias ? bias.dtype() : DType::bf16;
    cpu::Workspace workspace((a.values.size() + b.values.size()) * size_of(dtype));
    const float scale = *a.scale.data<float>() * *b.scale.data<float>();
    Matmul{out, decoded(workspace, a, dtype), decoded(workspace, b, dtype), MatmulForm::a_bt, bias, scale, add}.cpu();
}

}  // namespace titanite
