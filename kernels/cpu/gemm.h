// One large matmul on one thread.
#pragma once

#include "kernels/cpu/operand.h"

namespace titanite::cpu {

// c = scale * a b + bias, or c += scale * a b. The sums are in fp32, and are rounded to T once.
template <class T>
struct GemmOutput {
    T* data;  // (m, n)
    int64_t stride;
    bool accumulate;
    float scale = 1;
    const T* bias = nullptr;  // (n); not with `accumulate`
};

// scale * a b, for a depth so small that it is not worth a pass of its own over c.
template <class T>
struct ThinMatmul {
    Operand<T> a, b;
    int64_t k = 0;  // 0 for none
    float scale = 1;
};

// a is (m, k) and b is (k, n). No size may be 0. Out is In or float. `thin` is added to a b.
template <class In, class Out = float>
struct Gemm {
    GemmOutput<Out> c;
    Operand<In> a, b;
    int64_t m, n, k;
    ThinMatmul<In> thin;
};

// If the thread knows its next matmul, this one ends by fetching the start of that.
template <class In, class Out>
void gemm(const Gemm<In, Out>& op, const Gemm<In, Out>* next = nullptr);

// Without bf16 instructions, bf16 operands are widened first, so they save memory but no time.
bool has_bf16_instructions();

}  // namespace titanite::cpu
