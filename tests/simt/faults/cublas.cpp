// Misuses of cuBLASLt. Each changes one thing in a sound matmul.
#include <cublasLt.h>

#include <cmath>

#include "core/arena.h"
#include "tests/simt/faults/fault.h"
#include "tests/simt/faults/floats.h"

namespace titanite::simt {
namespace {

constexpr size_t workspace_room = 1024;

// Y = X Wt + bias, in row-major terms. X is (2, 3), the first columns of a (2, 4) buffer, and W is (4, 3).
struct Linear {
    Linear() { cublasLtCreate(&handle); }
    Linear(const Linear&) = delete;
    ~Linear() { cublasLtDestroy(handle); }

    void choose() {
        cublasLtMatmulPreferenceOpaque_t preference;
        cublasLtMatmulPreferenceInit(&preference);
        const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t which, const auto& value) {
            cublasLtMatmulPreferenceSetAttribute(&preference, which, &value, sizeof(value));
        };
        prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_room);
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, x_alignment);
        prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction_schemes);
        describe();
        int found = 0;
        cublasLtMatmulAlgoGetHeuristic(handle, &operation, &w_layout, &x_layout, &y_layout, &y_layout, &preference, 1,
                                       &choice, &found);
    }

    void multiply(cudaStream_t on) {
        describe();
        const float alpha = 1;
        cublasLtMatmul(handle, &operation, &alpha, w.data(), &w_layout, x_start, &x_layout, &beta, y_start, &y_layout,
                       y_start, &y_layout, &choice.algo, workspace_start, workspace_bytes, on);
    }

    void run() {
        choose();
        multiply(stream.get());
    }

    void check() {
        run();
        y.expect({11, 22, 33, 46, 14, 25, 36, 55}, stream.get());
    }

    void describe() {
        const cublasOperation_t transpose = CUBLAS_OP_T;
        cublasLtMatmulDescInit(&operation, compute_type, CUDA_R_32F);
        cublasLtMatmulDescSetAttribute(&operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, transpose_bytes);
        cublasLtMatmulDescSetAttribute(&operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof(epilogue));
        cublasLtMatmulDescSetAttribute(&operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias_start, sizeof(bias_start));
        cublasLtMatrixLayoutInit(&w_layout, w_type, 3, 4, 3);
        cublasLtMatrixLayoutInit(&x_layout, x_type, x_width, tokens, x_ld);
        cublasLtMatrixLayoutInit(&y_layout, y_type, 4, tokens, 4);
    }

    cuda::Stream stream = cuda::make_stream();
    Floats x{{1, 2, 3, -9, 4, 5, 6, -9}, stream.get()};
    Floats w{{1, 0, 0, 0, 1, 0, 0, 0, 1, 1, 1, 1}, stream.get()};
    Floats bias{{10, 20, 30, 40}, stream.get()};
    Floats y{std::vector<float>(8, NAN), stream.get()};
    cuda::DeviceMemory workspace = cuda::allocate(2 * workspace_room);

    // What a fault may change.
    const float* x_start = x.data();
    const float* bias_start = bias.data();
    float* y_start = y.data();
    std::byte* workspace_start = workspace.get();
    size_t workspace_bytes = workspace_room;
    int64_t tokens = 2;
    int64_t x_width = 3;
    int64_t x_ld = 4;
    float beta = 0;
    uint32_t x_alignment = 256;
    uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
    size_t transpose_bytes = 4;
    cudaDataType x_type = CUDA_R_32F;
    cudaDataType w_type = CUDA_R_32F;
    cudaDataType y_type = CUDA_R_32F;
    cublasComputeType_t compute_type = CUBLAS_COMPUTE_32F;
    cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_BIAS;

    cublasLtHandle_t handle = nullptr;
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t x_layout, w_layout, y_layout;
    cublasLtMatmulHeuristicResult_t choice;
};

bool add(const char* name, const char* symptom, void (*body)(Linear&, bool planted)) {
    return add_fault(std::string("cublas: ") + name, symptom, [body](bool planted) {
        Linear linear;
        body(linear, planted);
    });
}

bool add(const char* name, const char* symptom, void (*plant)(Linear&)) {
    return add_fault(std::string("cublas: ") + name, symptom, [plant](bool planted) {
        Linear linear;
        if (planted) plant(linear);
        linear.check();
    });
}

const bool added[] = {
    add("a leading dimension below the rows", "leading dimension of B is less", [](Linear& p) { p.x_ld = 2; }),
    add("a legal but wrong leading dimension", "wrong answer", [](Linear& p) { p.x_ld = 3; }),
    add("a leading dimension that overruns an allocation", "cublasLtMatmul's B", [](Linear& p) { p.x_ld = 6; }),
    add("mismatched dimensions", "mismatched dimensions", [](Linear& p) { p.x_width = 4; }),
    add("no tokens", "a size of zero", [](Linear& p) { p.tokens = 0; }),
    add("bf16 times fp32", "mix of types", [](Linear& p) { p.x_type = CUDA_R_16BF; }),
    add("TF32", "is unsupported", [](Linear& p) { p.compute_type = CUBLAS_COMPUTE_32F_FAST_TF32; }),
    add("an attribute of the wrong size", "TRANSA takes 4 bytes", [](Linear& p) { p.transpose_bytes = 1; }),
    add("a bias without its pointer", "no bias pointer", [](Linear& p) { p.bias_start = nullptr; }),
    add("adding to an output that was never set", "wrong answer", [](Linear& p) { p.beta = 1; }),
    add("the output over an input", "D overlaps B", [](Linear& p) { p.y_start = p.x.data(); }),
    add("a small workspace", "workspace is too small", [](Linear& p) { p.workspace_bytes /= 2; }),
    add("a misaligned workspace", "cublasLtMatmul's workspace", [](Linear& p) { p.workspace_start += 16; }),

    add("a leading dimension that overruns a tensor", "B reaches outside its tensor",
        [](Linear& p, bool planted) {
            const cuda::DeviceMemory memory = cuda::allocate(4096);
            Arena arena(memory.get(), 4096);
            const auto x = arena.allocate(8 * sizeof(float));
            p.x_start = reinterpret_cast<float*>(memory.get() + x->offset);
            cudaMemcpyAsync(memory.get() + x->offset, p.x.data(), 8 * sizeof(float), cudaMemcpyDeviceToDevice,
                            p.stream.get());
            if (planted) p.x_ld = 6;
            p.check();
        }),

    add("a slice whose alignment is not declared", "B is aligned to 4 bytes",
        [](Linear& p, bool planted) {
            p.x_start += 1;
            if (!planted) p.x_alignment = 4;
            p.run();
            p.y.expect({12, 23, 21, 36, 15, 26, 21, 42}, p.stream.get());
        }),

    add("an algorithm for another number of tokens", "chosen for another problem",
        [](Linear& p, bool planted) {
            p.tokens = planted ? 1 : 2;
            p.choose();
            p.tokens = 2;
            p.multiply(p.stream.get());
        }),

    add("partial sums in bf16", "REDUCTION_SCHEME_MASK",
        [](Linear& p, bool planted) {
            p.x_type = p.w_type = p.y_type = CUDA_R_16BF;
            if (!planted) p.reduction_schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
            p.run();
        }),

    add("one workspace on two streams", "two streams share a workspace",
        [](Linear& p, bool planted) {
            const cuda::Stream other = cuda::make_stream();
            p.check();
            if (!planted) p.workspace_start += workspace_room;
            p.multiply(other.get());
            cudaStreamSynchronize(other.get());
        }),

    add("data kept in the workspace", "wrong answer",
        [](Linear& p, bool planted) {
            const std::vector<float> values(workspace_room / sizeof(float), 1);
            const Floats kept(values, p.stream.get());
            if (planted) p.workspace_start = reinterpret_cast<std::byte*>(kept.data());
            p.check();
            kept.expect(values, p.stream.get());
        }),
};

}  // namespace
}  // namespace titanite::simt
