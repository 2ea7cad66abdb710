// RMSNorm on a CPU, with the residual add that comes before it in a decoder layer:
//
//     x += residual        out = x / sqrt(mean(x²) + eps) * weight
//
// That is a few operations for each element read, so the best that any kernel can do is to move each byte once.
#include "kernels/bench/ladders/rungs.h"
#include "kernels/cpu/math.h"

namespace titanite::bench {
namespace {

// 1. passes. One thread does each step to the whole tensor before the next, as separate PyTorch calls would.
// The compiler vectorises the first and last passes, but not the sum: adding floats in another order would change the
// result. So each addition waits some cycles for the one before.
template <class T>
void passes(const NormForward& op) {
    const int64_t rows = op.x.rows(), width = op.x.columns();
    for (int64_t t = 0; t < rows; t++) {
        T* x = op.x.row<T>(t);
        const T* residual = op.residual.row<T>(t);
        for (int64_t i = 0; i < width; i++) x[i] = narrow<T>(widen(x[i]) + widen(residual[i]));
    }
    std::vector<float> scales(rows);
    for (int64_t t = 0; t < rows; t++) {
        const T* x = op.x.row<T>(t);
        float squares = 0;
        for (int64_t i = 0; i < width; i++) squares += widen(x[i]) * widen(x[i]);
        scales[t] = 1 / std::sqrt(squares / width + op.eps);
    }
    for (int64_t t = 0; t < rows; t++) {
        T* out = op.out.row<T>(t);
        const T *x = op.x.row<T>(t), *weight = op.weight.data<T>();
        for (int64_t i = 0; i < width; i++) out[i] = narrow<T>(widen(x[i]) * scales[t] * widen(weight[i]));
    }
}

// 2. vectors. We choose the other order ourselves: cpu::dot() keeps sixteen running sums, which are one vector.
// Now memory is the limit. x is larger than the cache, so every pass fetches it again.
template <class T>
void vectors(const NormForward& op) {
    const int64_t rows = op.x.rows(), width = op.x.columns();
    for (int64_t t = 0; t < rows; t++) {
        T* x = op.x.row<T>(t);
        const T* residual = op.residual.row<T>(t);
        for (int64_t i = 0; i < width; i++) x[i] = narrow<T>(widen(x[i]) + widen(residual[i]));
    }
    std::vector<float> scales(rows);
    for (int64_t t = 0; t < rows; t++) {
        const T* x = op.x.row<T>(t);
        scales[t] = 1 / std::sqrt(cpu::dot(x, x, width) / width + op.eps);
    }
    for (int64_t t = 0; t < rows; t++) {
        T* out = op.out.row<T>(t);
        const T *x = op.x.row<T>(t), *weight = op.weight.data<T>();
        for (int64_t i = 0; i < width; i++) out[i] = narrow<T>(widen(x[i]) * scales[t] * widen(weight[i]));
    }
}

// 3. fused. The thread finishes one row before it starts the next, so only the first loop goes to memory for x.
// What is left is the rate at which one core can fetch.
template <class T>
void fused(const NormForward& op) {
    const int64_t width = op.x.columns();
    for (int64_t t = 0; t < op.x.rows(); t++) {
        T *out = op.out.row<T>(t), *x = op.x.row<T>(t);
        const T *residual = op.residual.row<T>(t), *weight = op.weight.data<T>();
        for (int64_t i = 0; i < width; i++) x[i] = narrow<T>(widen(x[i]) + widen(residual[i]));
        const float scale = 1 / std::sqrt(cpu::dot(x, x, width) / width + op.eps);
        for (int64_t i = 0; i < width; i++) out[i] = narrow<T>(widen(x[i]) * scale * widen(weight[i]));
    }
}

// 4. product, in kernels/cpu/norm.cpp. Rows do not depend on each other, so each thread takes a range of them.

template <auto in_fp32, auto in_bf16>
void by_type(const NormForward& op) {
    op.x.dtype() == DType::bf16 ? in_bf16(op) : in_fp32(op);
}

}  // namespace

Rungs<NormForward> rmsnorm_cpu_rungs() {
    return {{"passes", "a pass over the tensor for each step", by_type<passes<float>, passes<Bf16>>},
            {"vectors", "sixteen running sums", by_type<vectors<float>, vectors<Bf16>>},
            {"fused", "all steps on a row while it is in the cache", by_type<fused<float>, fused<Bf16>>},
            {"product", "threads share out the rows"}};
}

}  // namespace titanite::bench
