// Misuses of cuBLASLt's FP8. Each changes one thing in a sound matmul.
#include <cublasLt.h>

#include <bit>
#include <cmath>
#include <cstdlib>

#include "tests/simt/faults/fault.h"
#include "tests/simt/faults/floats.h"

namespace titanite::simt {
namespace {

constexpr float four_ones = std::bit_cast<float>(0x38383838);  // in e4m3

// 16 x 16 ones, scaled by 2 and by 3, times the same.
struct Fp8Matmul {
    void check() {
        cublasLtHandle_t handle = nullptr;
        cublasLtCreate(&handle);
        cublasLtMatmulDescOpaque_t operation;
        cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
        const auto describe = [&](cublasLtMatmulDescAttributes_t which, const auto& value) {
            cublasLtMatmulDescSetAttribute(&operation, which, &value, sizeof(value));
        };
        describe(CUBLASLT_MATMUL_DESC_TRANSA, a_operation);
        describe(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, a_scale);
        describe(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, b_scale);
        const int32_t fast = 1;
        cublasLtMatmulDescSetAttribute(&operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, &fast, fast_bytes);

        cublasLtMatrixLayoutOpaque_t input, output;
        cublasLtMatrixLayoutInit(&input, type, depth, 16, 16);
        cublasLtMatrixLayoutInit(&output, CUDA_R_32F, 16, 16, output_ld);
        cublasLtMatmulPreferenceOpaque_t preference;
        cublasLtMatmulPreferenceInit(&preference);
        cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &a_offset,
                                             sizeof(a_offset));
        cublasLtMatmulHeuristicResult_t choice;
        int found = 0;
        cublasLtMatmulAlgoGetHeuristic(handle, &operation, &input, &input, &output, &output, &preference, 1, &choice,
                                       &found);
        const float alpha = 1, beta = 0;
        cublasLtMatmul(handle, &operation, &alpha, ones.data() + a_offset / 4, &input, ones.data(), &input, &beta,
                       y.data(), &output, y.data(), &output, &choice.algo, nullptr, 0, stream.get());
        y.expect(std::vector<float>(256, 2 * 3 * 16), stream.get());
        cublasLtDestroy(handle);
    }

    cuda::Stream stream = cuda::make_stream();
    Floats ones{std::vector<float>(128, four_ones), stream.get()};
    Floats two{{2}, stream.get()};
    Floats three{{3}, stream.get()};
    Floats y{std::vector<float>(256, NAN), stream.get()};
    float on_host = 2;

    // What a fault may change.
    cudaDataType type = CUDA_R_8F_E4M3;
    cublasOperation_t a_operation = CUBLAS_OP_T;
    const float* a_scale = two.data();
    const float* b_scale = three.data();
    uint32_t a_offset = 16;
    int64_t depth = 16;
    int64_t output_ld = 16;
    size_t fast_bytes = 1;
};

bool add_fp8(const char* name, const char* symptom, void (*plant)(Fp8Matmul&)) {
    return add_fault(std::string("cublas: FP8 ") + name, symptom, [plant](bool planted) {
        Fp8Matmul matmul;
        if (planted) plant(matmul);
        matmul.check();
    });
}

const bool added_fp8[] = {
    add_fp8("in another form than TN", "needs A transposed", [](Fp8Matmul& p) { p.a_operation = CUBLAS_OP_N; }),
    add_fp8("with a depth that is not padded", "multiples of 16 bytes", [](Fp8Matmul& p) { p.depth = 12; }),
    add_fp8("into misaligned columns", "multiples of 16 bytes", [](Fp8Matmul& p) { p.output_ld = 17; }),
    add_fp8("from a misaligned pointer", "not aligned to 16", [](Fp8Matmul& p) { p.a_offset = 8; }),
    add_fp8("in e5m2 twice", "both be e5m2", [](Fp8Matmul& p) { p.type = CUDA_R_8F_E5M2; }),
    add_fp8("with a scale on the host", "not device memory", [](Fp8Matmul& p) { p.a_scale = &p.on_host; }),
    add_fp8("with a scale left out", "wrong answer", [](Fp8Matmul& p) { p.b_scale = nullptr; }),
    add_fp8("with FAST_ACCUM as an int", "FAST_ACCUM takes 1 bytes", [](Fp8Matmul& p) { p.fast_bytes = 4; }),
    add_fp8("settings for fp32", "only for FP8", [](Fp8Matmul& p) { p.type = CUDA_R_32F; }),
    add_fault("cublas: FP8 on Ampere", "sm_86 has no FP8",
              [](bool planted) {
                  setenv("TITANITE_SIMT_ARCH", planted ? "86" : "89", 1);
                  Fp8Matmul().check();
              }),
};

}  // namespace
}  // namespace titanite::simt
