// An operand is read as it is stored, in squares of vector_lanes words, each of which is transposed in registers if it
// lies the wrong way round. Waiting for memory is the limit.
#include "kernels/cpu/pack.h"

#include <algorithm>
#include <array>
#include <utility>

namespace titanite::cpu {
namespace {

constexpr int lanes = vector_lanes;
using Bits = VectorBits;

// A vector of words from the stored rows at x. A pair is two neighbours in a row, or else one from each of two rows.
template <class T, bool depth_along_rows>
Vector read_words(const T* x, int64_t stride) {
    if constexpr (per_word<T> == 1) {
        return load_widened(x);
    } else if constexpr (depth_along_rows) {
        return load(x);
    } else {
        return reinterpret_cast<Vector>(reinterpret_cast<Bits>(load_widened(x)) >> 16 |
                                        reinterpret_cast<Bits>(load_widened(x + stride)));
    }
}

// Lanes first, first + 1, ... of a and of b, taking turns.
template <int first, int... lane>
Vector interleave(Vector a, Vector b, std::integer_sequence<int, lane...>) {
#if __has_builtin(__builtin_shufflevector)
    return __builtin_shufflevector(a, b, (first + lane / 2 + lane % 2 * lanes)...);
#else  // g++ 11
    return __builtin_shuffle(a, b, Bits{(first + lane / 2 + lane % 2 * lanes)...});
#endif
}

// Interleaving the upper rows with the lower ones rotates the bits of each element's index by one. So log2(lanes)
// rounds exchange the row's bits for the column's.
[[gnu::always_inline]] inline void transpose(Vector (&square)[lanes]) {
    constexpr auto each_lane = std::make_integer_sequence<int, lanes>();
#pragma GCC unroll 4
    for (int round = 1; round < lanes; round *= 2) {
        Vector next[lanes];
#pragma GCC unroll 8
        for (int i = 0; i < lanes / 2; i++) {
            next[2 * i] = interleave<0>(square[i], square[i + lanes / 2], each_lane);
            next[2 * i + 1] = interleave<lanes / 2>(square[i], square[i + lanes / 2], each_lane);
        }
#pragma GCC unroll 16
        for (int i = 0; i < lanes; i++) square[i] = next[i];
    }
}

// Packs the stored matrix `from`, which is (rows, columns).
template <class T, bool depth_along_rows, bool transposing>
void pack(Rows to, const T* from, int64_t stride, int64_t rows, int64_t columns) {
    constexpr int tall = depth_along_rows ? 1 : per_word<T>;  // the stored rows and columns of one word
    constexpr int wide = depth_along_rows ? per_word<T> : 1;
    for (int64_t i = 0; i * tall < rows; i += lanes) {
        for (int64_t j = 0; j * wide < columns; j += lanes) {
            const T* corner = from + i * tall * stride + j * wide;
            int64_t step = stride;
            const int64_t height = std::min<int64_t>(lanes * tall, rows - i * tall);
            const int64_t width = std::min<int64_t>(lanes * wide, columns - j * wide);
            std::array<T, lanes * lanes * per_word<T>> edge;
            if (height * width < std::ssize(edge)) {
                edge = {};
                step = lanes * wide;
                for (int64_t row = 0; row < height; row++) std::copy_n(corner + row * stride, width, &edge[row * step]);
                corner = edge.data();
            }

            Vector square[lanes];
#pragma GCC unroll 16
            for (int row = 0; row < lanes; row++)
                square[row] = read_words<T, depth_along_rows>(corner + row * tall * step, step);
            if constexpr (transposing) transpose(square);
            const Rows target = transposing ? to.at(j, i) : to.at(i, j);
#pragma GCC unroll 16
            for (int row = 0; row < lanes; row++) store(target[row], square[row]);
        }
    }
}

}  // namespace

template <class T>
void pack_left(Rows to, Operand<T> a, int64_t m, int64_t k) {
    if (a.transposed) return pack<T, false, true>(to, a.data, a.stride, k, m);
    pack<T, true, false>(to, a.data, a.stride, m, k);
}

template <class T>
void pack_right(Rows to, Operand<T> b, int64_t k, int64_t n) {
    if (b.transposed) return pack<T, true, true>(to, b.data, b.stride, n, k);
    pack<T, false, false>(to, b.data, b.stride, k, n);
}

template void pack_left(Rows, Operand<float>, int64_t, int64_t);
template void pack_left(Rows, Operand<Bf16>, int64_t, int64_t);
template void pack_right(Rows, Operand<float>, int64_t, int64_t);
template void pack_right(Rows, Operand<Bf16>, int64_t, int64_t);

}  // namespace titanite::cpu
