// One matrix product on one thread, by oneDNN. No other file knows that library.
#pragma once

#include <cstdint>

#include "core/arena.h"
#include "core/dtype.h"

namespace titanite::cpu {

template <class T>
struct Operand {
    const T* data;
    int64_t stride;   // between stored rows
    bool transposed;  // the product uses the transpose of what is stored
};

struct GemmOutput {
    float* data;  // (m, n)
    int64_t stride;
    bool accumulate;
};

// For a matrix of floats in scratch. Rows that lie a power of two apart would compete for the same few cache lines.
constexpr int64_t cache_friendly_stride(int64_t columns) { return round_up(columns, 32) + 16; }

// c = a b or c += a b, where a is (m, k) and b is (k, n), after any transposing. No size may be 0.
void gemm(GemmOutput c, Operand<float> a, Operand<float> b, int64_t m, int64_t n, int64_t k);
void gemm(GemmOutput c, Operand<Bf16> a, Operand<Bf16> b, int64_t m, int64_t n, int64_t k);

// Without bf16 instructions, bf16 operands are widened first, so they save memory but no time.
bool has_bf16_instructions();

}  // namespace titanite::cpu
