// The small fp32 matrix product inside attention, whose operands are already in cache.
// A call to oneDNN would spend longer on packing them than this does on the product.
#pragma once

#include <cstdint>

namespace titanite::cpu {

#ifdef __AVX512F__
constexpr int64_t vector_lanes = 16;
#else
constexpr int64_t vector_lanes = 8;
#endif

// Rows of floats that start on vector boundaries.
struct Rows {
    float* data;
    int64_t stride;

    float* operator[](int64_t row) const { return data + row * stride; }
};

// The left operand is read one number at a time, so it can as well be a transpose.
struct AnyLayout {
    const float* data;
    int64_t row_step;
    int64_t column_step;
};
inline AnyLayout plain(Rows x) { return {x.data, x.stride, 1}; }
inline AnyLayout transposed(Rows x) { return {x.data, 1, x.stride}; }

// c = a b or c += a b, where a is (m, k), b is (k, n), and n is a multiple of vector_lanes.
void tile_product(Rows c, AnyLayout a, Rows b, int64_t m, int64_t n, int64_t k, bool accumulate);

}  // namespace titanite::cpu
