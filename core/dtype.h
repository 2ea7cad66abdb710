// The types of number that a tensor can hold.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

namespace titanite {

// bfloat16 is the upper half of a float: the same range, with 8 bits of precision instead of 24.
// It is only stored. All arithmetic widens it to float first.
enum class Bf16 : uint16_t {};

inline float widen(float x) { return x; }
inline float widen(Bf16 x) { return std::bit_cast<float>(static_cast<uint32_t>(x) << 16); }

// To the nearest T, ties to even.
template <class T>
T narrow(float x) {
    if constexpr (std::is_same_v<T, float>) {
        return x;
    } else {
        const auto bits = std::bit_cast<uint32_t>(x);
        const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;  // rounding could carry a NaN over into zero
        return static_cast<Bf16>((is_nan ? 0x7fc00000 : bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
    }
}

enum class DType { fp32, bf16, int32, uint8 };

constexpr int64_t size_of(DType dtype) { return dtype == DType::uint8 ? 1 : dtype == DType::bf16 ? 2 : 4; }

template <class T>
constexpr DType dtype_of() {
    if constexpr (std::is_same_v<T, float>) {
        return DType::fp32;
    } else if constexpr (std::is_same_v<T, Bf16>) {
        return DType::bf16;
    } else if constexpr (std::is_same_v<T, int32_t>) {
        return DType::int32;
    } else {
        static_assert(std::is_same_v<T, uint8_t>);
        return DType::uint8;
    }
}

// Calls body(float{}) or body(Bf16{}), so that one generic lambda serves both types.
template <class Body>
void with_float_type(DType dtype, const Body& body) {
    if (dtype == DType::bf16) {
        body(Bf16{});
    } else {
        body(float{});
    }
}

}  // namespace titanite
