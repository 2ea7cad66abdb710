// Loading cuBLASLt takes 200 MB, which a run on the CPU should not pay. So the program is not linked to it, but to
// these functions, which load it at the first call. The emulator has its own.
#include <cublasLt.h>
#include <dlfcn.h>

#include "core/error.h"

namespace {

// scripts/kit/pack looks for the name in the program.
#define TITANITE_SONAME_WITH(major) "libcublasLt.so." #major
#define TITANITE_SONAME(major) TITANITE_SONAME_WITH(major)

void* cublas_symbol(const char* name) {
    void* library = dlopen(TITANITE_SONAME(CUBLAS_VER_MAJOR), RTLD_LAZY);
    void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
    if (symbol == nullptr) throw titanite::RunError("cannot load cuBLASLt: {}", dlerror());
    return symbol;
}

template <auto function, class... Arguments>
auto call(const char* name, Arguments... arguments) {
    static const auto loaded = reinterpret_cast<decltype(function)>(cublas_symbol(name));
    return loaded(arguments...);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name): the names are
// NVIDIA's

size_t cublasLtGetVersion() { return call<cublasLtGetVersion>(__func__); }
const char* cublasLtGetStatusString(cublasStatus_t status) { return call<cublasLtGetStatusString>(__func__, status); }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return call<cublasLtCreate>(__func__, handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return call<cublasLtDestroy>(__func__, handle); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t stride) {
    return call<cublasLtMatrixLayoutCreate>(__func__, layout, type, rows, columns, stride);
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    return call<cublasLtMatrixLayoutDestroy>(__func__, layout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmul, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
    return call<cublasLtMatmulDescCreate>(__func__, matmul, compute, scale);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmul) {
    return call<cublasLtMatmulDescDestroy>(__func__, matmul);
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmul, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
    return call<cublasLtMatmulDescSetAttribute>(__func__, matmul, attribute, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes) {
    return call<cublasLtMatmulPreferenceCreate>(__func__, wishes);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) {
    return call<cublasLtMatmulPreferenceDestroy>(__func__, wishes);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wishes,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    size_t bytes) {
    return call<cublasLtMatmulPreferenceSetAttribute>(__func__, wishes, attribute, value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t matmul,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wishes, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
    return call<cublasLtMatmulAlgoGetHeuristic>(__func__, handle, matmul, a, b, c, d, wishes, wanted, results, found);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t matmul, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    return call<cublasLtMatmul>(__func__, handle, matmul, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d,
                                d_layout, algorithm, workspace, workspace_bytes, stream);
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
