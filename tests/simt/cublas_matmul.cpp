#include "tests/simt/cublas_matmul.h"

#include <cuda_fp8.h>

#include <array>
#include <limits>
#include <vector>

#include "kernels/cpu/gemm.h"

namespace titanite::simt {
namespace {

const char* name_of(cudaDataType type) {
    if (is_fp8(type)) return type == CUDA_R_8F_E4M3 ? "e4m3" : "e5m2";
    return type == CUDA_R_16BF ? "bf16" : "fp32";
}

// FP8 is widened to bf16, which holds it exactly.
DType computed_as(cudaDataType type) { return type == CUDA_R_32F ? DType::fp32 : DType::bf16; }

// By NVIDIA's own conversion. It is empty for any other type.
std::vector<Bf16> widened_fp8(const MatrixLayout& x, const void* data) {
    if (!is_fp8(x.type)) return {};
    std::array<Bf16, 256> table{};
    for (int byte = 0; byte < 256; byte++) {
        const __half half = __nv_cvt_fp8_to_halfraw(byte, x.type == CUDA_R_8F_E4M3 ? __NV_E4M3 : __NV_E5M2);
        table[byte] = narrow<Bf16>(__half2float(half));
    }
    std::vector<Bf16> values(x.ld * x.columns);
    for (int64_t start = 0; start < x.ld * x.columns; start += x.ld) {
        for (int64_t i = start; i < start + x.rows; i++) values[i] = table[static_cast<const uint8_t*>(data)[i]];
    }
    return values;
}

void check_fp8(const MatmulShape& shape) {
    require(architecture() >= 89, "cuBLASLt: sm_{} has no FP8", architecture());
    require(shape.a.type == CUDA_R_8F_E4M3 || shape.b.type == CUDA_R_8F_E4M3, "cuBLASLt: A and B may not both be e5m2");
    require(architecture() == 100 || (shape.transpose_a && !shape.transpose_b),
            "cuBLASLt: on sm_{}, FP8 needs A transposed and B not: {}", architecture(), shape.text());
    for (const MatrixLayout& x : {shape.a, shape.b, shape.c, shape.d}) {
        require((x.rows * size_of(x.type) | x.ld * size_of(x.type)) % 16 == 0,
                "cuBLASLt: with FP8, columns and leading dimensions must be multiples of 16 bytes: {}", shape.text());
    }
    require(!shape.has_bias || shape.d.type == CUDA_R_16BF,
            "cuBLASLt: with FP8, a bias beside fp32 would be bf16, which is not emulated");
}

std::string text_of(const MatrixLayout& x, bool transposed = false) {
    return fmt::format("{} {} x {} with ld {}{}", name_of(x.type), x.rows, x.columns, x.ld,
                       transposed ? ", transposed" : "");
}

void check_layout(const MatrixLayout& x, const char* name) {
    require(x.rows > 0 && x.columns > 0, "cuBLASLt: {} has a size of zero or less: {}", name, text_of(x));
    require(x.ld >= x.rows, "cuBLASLt: the leading dimension of {} is less than its rows: {}", name, text_of(x));
    require(std::max(x.ld, x.columns) <= std::numeric_limits<int32_t>::max(),
            "cuBLASLt: few algorithms take a size beyond 32 bits, as in {}: {}", name, text_of(x));
}

}  // namespace

std::string MatmulShape::text() const {
    return fmt::format("A {}; B {}; C {}; D {}{}", text_of(a, transpose_a), text_of(b, transpose_b), text_of(c),
                       text_of(d), has_bias ? "; a bias" : "");
}

void MatmulShape::check() const {
    check_layout(a, "A");
    check_layout(b, "B");
    check_layout(c, "C");
    check_layout(d, "D");
    const bool fp8 = is_fp8(a.type) && is_fp8(b.type);
    const bool types_fit = (fp8 || a.type == b.type) && c.type == d.type && !is_fp8(d.type) &&
                           (a.type != CUDA_R_32F || d.type == CUDA_R_32F);
    require(types_fit, "cuBLASLt: no matmul has this mix of types: {}", text());
    const bool sizes_fit = (transpose_a ? a.columns : a.rows) == d.rows &&
                           (transpose_b ? b.rows : b.columns) == d.columns &&
                           (transpose_b ? b.columns : b.rows) == depth() && c.rows == d.rows && c.columns == d.columns;
    require(sizes_fit, "cuBLASLt: mismatched dimensions: {}", text());
    require(fp8 || !(fast_accumulation || has_scales), "cuBLASLt: FAST_ACCUM and scale pointers are only for FP8");
    if (fp8) check_fp8(*this);
}

void CublasMatmul::check(const Region& workspace) const {
    const auto check_operand = [&](const char* name, const Region& region, cudaDataType type, bool may_be_output) {
        require_live_memory(region, is_fp8(shape.a.type) ? 16 : size_of(type),
                            fmt::format("cublasLtMatmul's {}", name));
        require(may_be_output || !overlap(region, shape.d.at(d)), "cublasLtMatmul: D overlaps {}", name);
        require(!overlap(workspace, region), "cublasLtMatmul: the workspace overlaps {}", name);
    };
    check_operand("D", shape.d.at(d), shape.d.type, true);
    check_operand("A", shape.a.at(a), shape.a.type, false);
    check_operand("B", shape.b.at(b), shape.b.type, false);
    require(c != d || shape.c == shape.d, "cublasLtMatmul: in place, C and D need one layout: {}", shape.text());
    if (c != d && beta != 0) check_operand("C", shape.c.at(c), shape.c.type, false);
    if (shape.has_bias) check_operand("bias", {bias, shape.d.rows * size_of(shape.d.type)}, shape.d.type, false);
    for (const float* scale : {a_scale, b_scale}) {
        if (scale != nullptr) check_operand("scale", {scale, sizeof(float)}, CUDA_R_32F, false);
    }
}

// Read as row-major, each buffer holds its matrix's transpose, and the transpose of D is that of B times that of A.
void CublasMatmul::compute() const {
    const int64_t m = shape.d.rows;
    const int64_t n = shape.d.columns;
    std::vector<float> sums(m * n);
    const std::vector<Bf16> wide_a = widened_fp8(shape.a, a);
    const std::vector<Bf16> wide_b = widened_fp8(shape.b, b);
    const void* a_values = wide_a.empty() ? a : wide_a.data();
    const void* b_values = wide_b.empty() ? b : wide_b.data();
    const float factor = alpha * (a_scale != nullptr ? *a_scale : 1) * (b_scale != nullptr ? *b_scale : 1);
    with_float_type(computed_as(shape.a.type), [&]<class In>(In) {
        const cpu::Operand<In> left{static_cast<const In*>(b_values), shape.b.ld, shape.transpose_b};
        const cpu::Operand<In> right{static_cast<const In*>(a_values), shape.a.ld, shape.transpose_a};
        cpu::gemm(cpu::Gemm<In>{{sums.data(), m, false}, left, right, n, m, shape.depth()});
    });
    with_float_type(computed_as(shape.d.type), [&]<class Out>(Out) {
        for (int64_t column = 0; column < n; column++) {
            for (int64_t row = 0; row < m; row++) {
                float value = factor * sums[column * m + row];
                if (beta != 0) value += beta * widen(static_cast<const Out*>(c)[column * shape.c.ld + row]);
                if (shape.has_bias) value += widen(static_cast<const Out*>(bias)[row]);
                static_cast<Out*>(d)[column * shape.d.ld + row] = narrow<Out>(value);
            }
        }
    });
}

}  // namespace titanite::simt
