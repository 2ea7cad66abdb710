#include "kernels/cpu/onednn.h"

#include <array>
#include <dnnl.hpp>

#include "core/error.h"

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
// sizes takes as long to make as a small matmul takes to run.
dnnl::matmul::primitive_desc describe_bf16_matmul(bool transpose_a, bool transpose_b, bool accumulate) {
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

bool has(dnnl::cpu_isa instructions) {
    static const auto available = static_cast<unsigned>(dnnl::get_effective_cpu_isa());
    return (available & static_cast<unsigned>(instructions)) == static_cast<unsigned>(instructions);
}

bool multiplies_bf16() {
    if (!has(dnnl::cpu_isa::avx512_core_bf16)) return false;
    const auto matmul = describe_bf16_matmul(true, false, true);
    return matmul && !std::string_view(matmul.impl_info_str()).starts_with("ref");  // its slow last resort
}

}  // namespace

const OnednnAbilities& onednn_abilities() {
    static const OnednnAbilities abilities{has(dnnl::cpu_isa::avx512_core), multiplies_bf16(),
                                           has(dnnl::cpu_isa::avx512_core_amx)};
    return abilities;
}

void onednn_gemm(GemmOutput<float> c, Operand<Bf16> a, Operand<Bf16> b, int64_t m, int64_t n, int64_t k) {
    thread_local dnnl::stream stream(engine());
    thread_local std::array<dnnl::matmul, 8> primitives;
    dnnl::matmul& primitive = primitives[4 * a.transposed + 2 * b.transposed + c.accumulate];
    if (!primitive) primitive = describe_bf16_matmul(a.transposed, b.transposed, c.accumulate);
    const auto input = [](Operand<Bf16> x, int64_t rows, int64_t columns) {
        return dnnl::memory(matrix(Type::bf16, rows, columns, x.stride, x.transposed), engine(),
                            const_cast<Bf16*>(x.data));
    };
    const dnnl::memory output(matrix(Type::f32, m, n, c.stride, false), engine(), c.data);
    primitive.execute(stream,
                      {{DNNL_ARG_SRC, input(a, m, k)}, {DNNL_ARG_WEIGHTS, input(b, k, n)}, {DNNL_ARG_DST, output}});
    stream.wait();
}

void onednn_gemm(GemmOutput<float> c, Operand<float> a, Operand<float> b, int64_t m, int64_t n, int64_t k) {
    const dnnl_status_t status = dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', m, n, k, 1, a.data,
                                            a.stride, b.data, b.stride, c.accumulate ? 1 : 0, c.data, c.stride);
    EXPECT(status == dnnl_success);
}

}  // namespace titanite::cpu
