#include "kernels/cpu/gemm.h"

#include <array>
#include <dnnl.hpp>

#include "core/error.h"
#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"

namespace titanite::cpu {
namespace {

using Type = dnnl::memory::data_type;

dnnl::memory::desc matrix(Type type, int64_t rows, int64_t columns, int64_t stride, bool transposed) {
    return {{rows, columns}, type, transposed ? dnnl::memory::dims{1, stride} : dnnl::memory::dims{stride, 1}};
}

const dnnl::engine& engine() {
    static const dnnl::engine instance(dnnl::engine::kind::cpu, 0);
    return instance;
}

// Sizes are left open until the call. Packing and routing give new sizes in every step, and a primitive for fixed
// sizes takes as long to make as a small product takes to run.
dnnl::matmul::primitive_desc describe_bf16_product(bool transpose_a, bool transpose_b, bool accumulate) {
    const int64_t any = DNNL_RUNTIME_DIM_VAL;
    const dnnl::memory::desc a = matrix(Type::bf16, any, any, any, transpose_a);
    const dnnl::memory::desc b = matrix(Type::bf16, any, any, any, transpose_b);
    const dnnl::memory::desc c = matrix(Type::f32, any, any, any, false);
    dnnl::post_ops then;
    if (accumulate) then.append_sum();
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(then);
#if DNNL_VERSION_MAJOR >= 3
    return {engine(), a, b, c, attributes, /*allow_empty=*/true};
#else
    return {dnnl::matmul::desc(a, b, c), attributes, engine(), /*allow_empty=*/true};
#endif
}

void bf16_gemm(GemmOutput c, Operand<Bf16> a, Operand<Bf16> b, int64_t m, int64_t n, int64_t k) {
    thread_local dnnl::stream stream(engine());
    thread_local std::array<dnnl::matmul, 8> primitives;
    dnnl::matmul& primitive = primitives[4 * a.transposed + 2 * b.transposed + c.accumulate];
    if (!primitive) primitive = describe_bf16_product(a.transposed, b.transposed, c.accumulate);
    const auto input = [](Operand<Bf16> x, int64_t rows, int64_t columns) {
        return dnnl::memory(matrix(Type::bf16, rows, columns, x.stride, x.transposed), engine(),
                            const_cast<Bf16*>(x.data));
    };
    const dnnl::memory output(matrix(Type::f32, m, n, c.stride, false), engine(), c.data);
    primitive.execute(stream,
                      {{DNNL_ARG_SRC, input(a, m, k)}, {DNNL_ARG_WEIGHTS, input(b, k, n)}, {DNNL_ARG_DST, output}});
    stream.wait();
}

Operand<float> widened(Scratch& scratch, const Bf16* data, int64_t stride, int64_t rows, int64_t columns,
                       bool transposed) {
    if (transposed) std::swap(rows, columns);
    float* values = scratch.get(rows * columns);
    for (int64_t row = 0; row < rows; row++) convert(values + row * columns, data + row * stride, columns);
    return {values, columns, transposed};
}

// A slab of the depth at a time, so that the fp32 copies stay in cache.
void widening_gemm(GemmOutput c, Operand<Bf16> a, Operand<Bf16> b, int64_t m, int64_t n, int64_t k) {
    thread_local Scratch a_scratch;
    thread_local Scratch b_scratch;
    constexpr int64_t slab = 256;
    for (int64_t first = 0; first < k; first += slab, c.accumulate = true) {
        const int64_t depth = std::min(slab, k - first);
        const Bf16* a_slab = a.data + first * (a.transposed ? a.stride : 1);
        const Bf16* b_slab = b.data + first * (b.transposed ? 1 : b.stride);
        gemm(c, widened(a_scratch, a_slab, a.stride, m, depth, a.transposed),
             widened(b_scratch, b_slab, b.stride, depth, n, b.transposed), m, n, depth);
    }
}

}  // namespace

bool has_bf16_instructions() {
    static const bool answer = [] {
        const auto needed = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
        if ((static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & needed) != needed) return false;
        const auto product = describe_bf16_product(true, false, true);
        return product && !std::string_view(product.impl_info_str()).starts_with("ref");  // its slow last resort
    }();
    return answer;
}

void gemm(GemmOutput c, Operand<float> a, Operand<float> b, int64_t m, int64_t n, int64_t k) {
    const dnnl_status_t status = dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', m, n, k, 1, a.data,
                                            a.stride, b.data, b.stride, c.accumulate ? 1 : 0, c.data, c.stride);
    EXPECT(status == dnnl_success);
}

void gemm(GemmOutput c, Operand<Bf16> a, Operand<Bf16> b, int64_t m, int64_t n, int64_t k) {
    (has_bf16_instructions() ? bf16_gemm : widening_gemm)(c, a, b, m, n, k);
}

}  // namespace titanite::cpu
