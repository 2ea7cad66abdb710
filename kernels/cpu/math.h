// Arithmetic that the compiler can vectorise: plain loops, and functions without branches or library calls.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "core/dtype.h"

namespace titanite::cpu {

// e^x to within 2 units in the last place. It is exactly 0 below -87, and stops growing at 88.
// With x = n ln 2 + r, e^x = 2^n e^r: 2^n is written straight into a float's exponent, and r is small enough for a
// short Taylor series. It takes a float, or a Vector with its Bits (see vector.h).
template <class Float, class Bits = uint32_t>
Float fast_exp(Float x) {
    const Float bounded = x > 88.0F ? 88.0F : x;
    const Float shifted = bounded * 1.44269504F + 12582912.0F;  // adding 1.5 * 2^23 rounds to a whole number
    const Float n = shifted - 12582912.0F;
    const Float r = bounded - n * 0.693359375F + n * 2.12194440e-4F;  // ln 2 in two parts, the first one short
    Float series = r * (1.0F / 5040) + 1.0F / 720;
    series = series * r + 1.0F / 120;
    series = series * r + 1.0F / 24;
    series = series * r + 1.0F / 6;
    series = series * r + 0.5F;
    series = series * r + 1;
    series = series * r + 1;
    const auto power = std::bit_cast<Float>((std::bit_cast<Bits>(shifted) + 127) << 23);
    return x < -87.0F ? 0.0F : series * power;
}

inline float sigmoid(float x) { return 1 / (1 + fast_exp(-x)); }

template <class Out, class In>
void convert(Out* out, const In* x, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) out[i] = narrow<Out>(widen(x[i]));
}

// out += scale * x
template <class Out, class In>
void add_scaled(Out* out, const In* x, float scale, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) out[i] = narrow<Out>(widen(out[i]) + scale * widen(x[i]));
}

// The sum of term(i) for each i below `count`. Sixteen running sums make it vectorisable, and more exact than one.
template <class Term>
[[gnu::always_inline]] inline float sum(int64_t count, const Term& term) {
    constexpr int lanes = 16;
    float sums[lanes] = {};
    const int64_t whole = count / lanes * lanes;
    for (int64_t i = 0; i < whole; i += lanes) {
#pragma omp simd
        for (int lane = 0; lane < lanes; lane++) sums[lane] += term(i + lane);
    }
    for (int lane = 0; lane < 8; lane++) sums[lane] += sums[lane + 8];
    for (int lane = 0; lane < 4; lane++) sums[lane] += sums[lane + 4];
    float total = (sums[0] + sums[2]) + (sums[1] + sums[3]);
    for (int64_t i = whole; i < count; i++) total += term(i);
    return total;
}

template <class A, class B>
float dot(const A* a, const B* b, int64_t count) {
    return sum(count, [=](int64_t i) { return widen(a[i]) * widen(b[i]); });
}

}  // namespace titanite::cpu
