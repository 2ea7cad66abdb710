// Matmuls by cuBLASLt.
//
// It thinks in columns, and a row-major matrix read by columns is its transpose. So it is asked for outᵀ = bᵀ aᵀ: our b
// is its A, and our a is its B.
#include "kernels/matmul.h"

#include <cublasLt.h>

#include "kernels/cuda/gpu.h"
#include "kernels/cuda/runtime.h"
#include "kernels/elementwise.h"
#include "kernels/fp8.h"
#include "kernels/lora_matmul.h"

namespace titanite {
namespace {

constexpr int64_t workspace_bytes = Fp8Matmul::workspace_bytes;  // what Hopper's kernels ask for
constexpr size_t most_plans = 4096;                              // each new count of tokens brings a few dozen

void check(cublasStatus_t status, std::string_view doing) {
    if (status != CUBLAS_STATUS_SUCCESS)
        throw RunError("cuBLASLt failed while {}: {}", doing, cublasLtGetStatusString(status));
}

template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cuda::Release<destroy>>;
using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

template <class Handle, auto destroy>
Owned<Handle, destroy> make(const auto& create, const auto&... arguments) {
    Handle handle = nullptr;
    check(create(&handle, arguments...), "describing a matmul");
    return Owned<Handle, destroy>(handle);
}

// The value must have exactly the attribute's size.
void set(const auto& setter, const auto& owner, auto attribute, const auto& value) {
    check(setter(owner.get(), attribute, &value, sizeof value), "describing a matmul");
}

// A Matmul whose a and b may be the bytes of FP8 matrices.
struct Problem : Matmul {
    Fp8Matrix fp8_a;
    Fp8Matrix fp8_b;

    bool is_fp8() const { return a.dtype() == DType::uint8; }
};

Layout layout_of(const Tensor& tensor, Fp8Format format = {}) {
    cudaDataType type = tensor.dtype() == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F;
    if (tensor.dtype() == DType::uint8) type = format == Fp8Format::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
    return make<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>(cublasLtMatrixLayoutCreate, type, tensor.columns(),
                                                                     tensor.rows(), tensor.stride());
}

// The largest power of two, up to 256, that divides the address.
uint32_t alignment_of(const Tensor& tensor) {
    return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.address()) | 256);
}

// The descriptors and the algorithm for one shape of matmul.
class Plan {
public:
    Plan(cublasLtHandle_t handle, const Problem& op)
        : handle_(handle),
          a_(layout_of(op.b, op.fp8_b.format)),
          b_(layout_of(op.a, op.fp8_a.format)),
          out_(layout_of(op.out)) {
        const auto transposed_if = [](bool condition) -> int32_t { return condition ? CUBLAS_OP_T : CUBLAS_OP_N; };
        describe(CUBLASLT_MATMUL_DESC_TRANSA, transposed_if(op.form == MatmulForm::a_bt));
        describe(CUBLASLT_MATMUL_DESC_TRANSB, transposed_if(op.form == MatmulForm::at_b));
        if (op.bias) describe(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
        // As in torchao, only the forward leaves its whole sum to the tensor cores, which keep fewer bits than fp32.
        if (op.is_fp8() && op.fp8_a.format == Fp8Format::e4m3) describe(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
        point_at_bias_and_scales(op);  // the choice depends on them
        choose_algorithm(op);
    }

    void run(const Problem& op, const Tensor& workspace, cudaStream_t stream) {
        point_at_bias_and_scales(op);
        const float alpha = op.scale;
        const float beta = op.add ? 1 : 0;
        check(cublasLtMatmul(handle_, matmul_.get(), &alpha, op.b.address(), a_.get(), op.a.address(), b_.get(), &beta,
                             op.out.address(), out_.get(), op.out.address(), out_.get(), &choice_.algo,
                             workspace.address(), workspace.bytes(), stream),
              "starting a matmul");
    }

private:
    void describe(cublasLtMatmulDescAttributes_t attribute, const auto& value) {
        set(cublasLtMatmulDescSetAttribute, matmul_, attribute, value);
    }

    void point_at_bias_and_scales(const Problem& op) {
        if (op.bias) describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.address());
        if (!op.is_fp8()) return;
        describe(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, op.fp8_b.scale.address());
        describe(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, op.fp8_a.scale.address());
    }

    // The library's first guess. Timing several would make runs differ from each other.
    void choose_algorithm(const Matmul& op) {
        const auto wishes =
            make<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>(cublasLtMatmulPreferenceCreate);
        const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, const auto& value) {
            set(cublasLtMatmulPreferenceSetAttribute, wishes, attribute, value);
        };
        wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_bytes});
        // A matmul that is split along its depth must not round its partial sums to bf16.
        wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
        // It sees no addresses, and would assume the best.
        wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(op.b));
        wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(op.a));
        wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(op.out));
        wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(op.out));

        int found = 0;
        const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
            handle_, matmul_.get(), a_.get(), b_.get(), out_.get(), out_.get(), wishes.get(), 1, &choice_, &found);
        if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "choosing an algorithm");
        if (status != CUBLAS_STATUS_SUCCESS || found == 0 || choice_.state != CUBLAS_STATUS_SUCCESS) {
            throw RunError("cuBLASLt has no algorithm for a matmul of {} x {} with depth {}", op.out.rows(),
                           op.out.columns(), op.depth());
        }
    }

    cublasLtHandle_t handle_;
    // COMPUTE_32F on fp32 is true fp32, not TF32.
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> matmul_ =
        make<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>(cublasLtMatmulDescCreate, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    Layout a_;
    Layout b_;
    Layout out_;
    cublasLtMatmulHeuristicResult_t choice_{};
};

class Cublas {
public:
    explicit Cublas(Gpu& /*gpu*/) {}

    Plan& plan_for(const Problem& op) {
        Key key{static_cast<int64_t>(op.form), static_cast<int64_t>(op.fp8_a.format),
                static_cast<int64_t>(op.fp8_b.format)};
        auto* next = key.begin() + 3;
        for (const Tensor* tensor : {&op.out, &op.a, &op.b, &op.bias}) {
            for (const int64_t fact : {tensor->rows(), tensor->columns(), tensor->stride(), size_of(tensor->dtype()),
                                       int64_t{alignment_of(*tensor)}})
                *next++ = fact;
        }
        if (plans_.size() == most_plans) plans_.clear();
        return plans_.try_emplace(key, handle_.get(), op).first->second;
    }

private:
    using Key = std::array<int64_t, 3 + 4 * 5>;

    Owned<cublasLtHandle_t, cublasLtDestroy> handle_ = make<cublasLtHandle_t, cublasLtDestroy>(cublasLtCreate);
    std::map<Key, Plan> plans_;
};

// cuBLASLt does not say what it does with a size of zero, so it is never given one.
void multiply(Gpu& gpu, const Problem& op) {
    const Tensor& out = op.out;
    if (out.size() == 0 || (op.depth() == 0 && op.add)) return;
    if (op.depth() == 0) {
        EXPECT(!op.bias);
        const int64_t element = size_of(out.dtype());
        return cuda::check(cudaMemset2DAsync(out.address(), out.stride() * element, 0, out.columns() * element,
                                             out.rows(), gpu.stream()),
                           "clearing memory");
    }
    gpu.library<Cublas>().plan_for(op).run(op, gpu.scratch(DType::uint8, workspace_bytes), gpu.stream());
}

}  // namespace

void Matmul::cuda(Gpu& gpu) const { multiply(gpu, {*this}); }

void LoraMatmul::cuda(Gpu& gpu) const {
    const bool terms_first = terms_fill_out();
    if (!terms_first) frozen.cuda(gpu);
    for (const LoraTerms::Term& term : terms.list) terms.matmul(term, frozen.out, frozen.form, !terms_first).cuda(gpu);
    if (terms_first)
        Matmul{.out = frozen.out, .a = frozen.a, .b = frozen.b, .form = frozen.form, .add = true}.cuda(gpu);
}

void Fp8Matmul::cuda(Gpu& gpu) const {
    const auto multiply_into = [&](const Tensor& result, const Tensor& its_bias) {
        multiply(gpu, {{result, a.values.slice_rows(0, a.rows), b.values, MatmulForm::a_bt, its_bias, 1, add}, a, b});
    };
    if (is_aligned()) return multiply_into(out, bias);

    const Tensor padded = gpu.scratch(out.dtype(), out.rows(), b.values.rows());
    const Tensor padded_bias = bias ? gpu.scratch(out.dtype(), padded.columns()) : Tensor();
    if (add) Copy{padded.slice_columns(0, out.columns()), out}.cuda(gpu);
    if (bias) Copy{padded_bias.slice_rows(0, bias.size()), bias.reshape(bias.size(), 1)}.cuda(gpu);
    multiply_into(padded, padded_bias);
    Copy{out, padded.slice_columns(0, out.columns())}.cuda(gpu);
}

}  // namespace titanite
