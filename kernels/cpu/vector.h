// The processor's widest vector, and the words of which matmuls are made.
//
// A word is 32 bits of an operand. Usually that is one float. AVX-512's bf16 instruction multiplies pairs instead,
// sum += a0 b0 + a1 b1, in the time of one float, and there a word is two bf16 that are neighbours along the depth.
// Words of both kinds are kept in floats, so that everything but the multiply-add itself is written once.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#include "core/dtype.h"
#include "core/extent.h"

namespace titanite::cpu {

#ifdef __AVX512F__
constexpr int vector_lanes = 16;
#else
constexpr int vector_lanes = 8;
#endif

using Vector [[gnu::vector_size(vector_lanes * sizeof(float))]] = float;
using VectorBits [[gnu::vector_size(sizeof(Vector))]] = uint32_t;

// From and to any address.
template <class V = Vector>
V load(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof value);
    return value;
}
template <class V>
void store(void* to, V value) {
    std::memcpy(to, &value, sizeof value);
}

// The same for the types of tensors.
inline Vector load_widened(const float* from) { return load(from); }
inline Vector load_widened(const Bf16* from) {
#ifdef __AVX512F__  // g++ 12 would convert each half alone
    const auto bits = reinterpret_cast<VectorBits>(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)));
#else
    using Halves [[gnu::vector_size(sizeof(Vector) / 2)]] = uint16_t;
    const auto bits = __builtin_convertvector(load<Halves>(from), VectorBits);
#endif
    return reinterpret_cast<Vector>(bits << 16);
}
inline void store_narrowed(float* to, Vector x) { store(to, x); }
inline void store_narrowed(Bf16* to, Vector x) {
#ifdef __AVX512BF16__
    store(to, _mm512_cvtneps_pbh(x));  // as narrow() does, but for numbers below 2^-126, which become 0
#else
#pragma omp simd
    for (int lane = 0; lane < vector_lanes; lane++) to[lane] = narrow<Bf16>(x[lane]);
#endif
}

// How many T are in a word. Without the instruction, a bf16 is widened to a float when it is packed.
template <class T>
constexpr int per_word = 1;

template <class T>
constexpr int64_t words_for(int64_t depth) {
    return divide_up(depth, per_word<T>);
}

// sum + a * b, for one word of a and a vector of words of b. Written any other way, g++ 12 moves the sums of an
// unrolled loop from register to register, and some to the stack.
template <class T>
Vector multiply_add(Vector sum, float a, Vector b) {
#ifdef __FMA__
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a - Vector{}), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

// Results that are to be operands in their turn. The first makes words of the same lanes of consecutive rows.
inline Vector words_down(const Vector (&rows)[1]) { return rows[0]; }

// The second pairs neighbours within a row of words, in which x's first lane is number `first`.
template <class T>
void store_words_along(float* row, int64_t first, Vector x) {
    store(row + first, x);
}

#ifdef __AVX512BF16__
template <>
inline constexpr int per_word<Bf16> = 2;

template <>
inline Vector multiply_add<Bf16>(Vector sum, float a, Vector b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_ps(a)), "v"(b));
    return sum;
}

inline Vector words_down(const Vector (&rows)[2]) {
    const __m512i taking_turns = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7,
                                                  22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    const auto halves = reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(rows[1], rows[0]));
    return reinterpret_cast<Vector>(_mm512_permutexvar_epi16(taking_turns, halves));
}

template <>
inline void store_words_along<Bf16>(float* row, int64_t first, Vector x) {
    store(row + first / 2, _mm512_cvtneps_pbh(x));
}
#endif

// A matrix of floats or words in scratch.
struct Rows {
    float* data;
    int64_t stride;

    float* operator[](int64_t row) const { return data + row * stride; }
    Rows at(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
};

// Rows that lie a power of two apart would compete for the same few cache lines.
constexpr int64_t cache_friendly_stride(int64_t columns) { return round_up(columns, 32) + 16; }

}  // namespace titanite::cpu
