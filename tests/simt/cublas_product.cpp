#include "tests/simt/cublas_product.h"

#include <limits>
#include <vector>

#include "kernels/cpu/gemm.h"

namespace titanite::simt {
namespace {

std::string text_of(const MatrixLayout& x, bool transposed = false) {
    return fmt::format("{} {} x {} with ld {}{}", x.type == DType::bf16 ? "bf16" : "fp32", x.rows, x.columns, x.ld,
                       transposed ? ", transposed" : "");
}

void check_layout(const MatrixLayout& x, const char* name) {
    require(x.rows > 0 && x.columns > 0, "cuBLASLt: {} has a size of zero or less: {}", name, text_of(x));
    require(x.ld >= x.rows, "cuBLASLt: the leading dimension of {} is less than its rows: {}", name, text_of(x));
    require(std::max(x.ld, x.columns) <= std::numeric_limits<int32_t>::max(),
            "cuBLASLt: few algorithms take a size beyond 32 bits, as in {}: {}", name, text_of(x));
}

}  // namespace

std::string ProductShape::text() const {
    return fmt::format("A {}; B {}; C {}; D {}{}", text_of(a, transpose_a), text_of(b, transpose_b), text_of(c),
                       text_of(d), has_bias ? "; a bias" : "");
}

void ProductShape::check() const {
    check_layout(a, "A");
    check_layout(b, "B");
    check_layout(c, "C");
    check_layout(d, "D");
    const bool types_fit = a.type == b.type && c.type == d.type && (a.type == DType::bf16 || d.type == DType::fp32);
    require(types_fit, "cuBLASLt: no product has this mix of types: {}", text());
    const bool sizes_fit = (transpose_a ? a.columns : a.rows) == d.rows &&
                           (transpose_b ? b.rows : b.columns) == d.columns &&
                           (transpose_b ? b.columns : b.rows) == depth() && c.rows == d.rows && c.columns == d.columns;
    require(sizes_fit, "cuBLASLt: mismatched dimensions: {}", text());
}

void Product::check(const Region& workspace) const {
    const auto check_operand = [&](const char* name, const Region& region, DType type, bool may_be_output) {
        require_live_memory(region, size_of(type), fmt::format("cublasLtMatmul's {}", name));
        require(may_be_output || !overlap(region, shape.d.at(d)), "cublasLtMatmul: D overlaps {}", name);
        require(!overlap(workspace, region), "cublasLtMatmul: the workspace overlaps {}", name);
    };
    check_operand("D", shape.d.at(d), shape.d.type, true);
    check_operand("A", shape.a.at(a), shape.a.type, false);
    check_operand("B", shape.b.at(b), shape.b.type, false);
    require(c != d || shape.c == shape.d, "cublasLtMatmul: in place, C and D need one layout: {}", shape.text());
    if (c != d && beta != 0) check_operand("C", shape.c.at(c), shape.c.type, false);
    if (shape.has_bias) check_operand("bias", {bias, shape.d.rows * size_of(shape.d.type)}, shape.d.type, false);
}

// Read as row-major, each buffer holds its matrix's transpose, and the transpose of D is that of B times that of A.
void Product::compute() const {
    const int64_t m = shape.d.rows;
    const int64_t n = shape.d.columns;
    std::vector<float> sums(m * n);
    with_float_type(shape.a.type, [&]<class In>(In) {
        const cpu::Operand<In> left{static_cast<const In*>(b), shape.b.ld, shape.transpose_b};
        const cpu::Operand<In> right{static_cast<const In*>(a), shape.a.ld, shape.transpose_a};
        cpu::gemm({sums.data(), m, false}, left, right, n, m, shape.depth());
    });
    with_float_type(shape.d.type, [&]<class Out>(Out) {
        for (int64_t column = 0; column < n; column++) {
            for (int64_t row = 0; row < m; row++) {
                float value = alpha * sums[column * m + row];
                if (beta != 0) value += beta * widen(static_cast<const Out*>(c)[column * shape.c.ld + row]);
                if (shape.has_bias) value += widen(static_cast<const Out*>(bias)[row]);
                static_cast<Out*>(d)[column * shape.d.ld + row] = narrow<Out>(value);
            }
        }
    });
}

}  // namespace titanite::simt
