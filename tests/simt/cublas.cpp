// A stand-in for cuBLASLt: its handles, descriptors and algorithms. What the real library refuses, leaves undefined or
// does with less precision is rejected, and so is every feature that is not emulated.
#include <cublasLt.h>

#include <array>
#include <bit>
#include <cstring>
#include <set>
#include <vector>

#include "tests/simt/cublas_matmul.h"

struct cublasLtContext {
    struct Workspace {
        titanite::simt::Region region;
        cudaStream_t stream;
    };

    int device;
    std::vector<Workspace> workspaces;  // all that it has been given
};

namespace titanite::simt {
namespace {

using Alignments = std::array<uint32_t, 4>;  // of A, B, C and D, in bytes
constexpr int64_t workspace_alignment = 256;
constexpr uint32_t widest_load = 16;

// --- What lies inside the library's opaque structs. Each starts with a mark that tells a made one from stray bytes.

struct Layout {
    static constexpr const char* kind = "matrix layout";
    const char* mark = kind;
    MatrixLayout matrix;
};

struct Operation {
    static constexpr const char* kind = "matmul descriptor";
    const char* mark = kind;
    bool transpose_a = false;
    bool transpose_b = false;
    bool has_bias = false;
    const void* bias = nullptr;
    bool fast_accumulation = false;
    const float* a_scale = nullptr;
    const float* b_scale = nullptr;
};

struct Preference {
    static constexpr const char* kind = "preference";
    const char* mark = kind;
    uint64_t workspace_bytes = 0;
    uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
    Alignments alignments = {256, 256, 256, 256};
};

// It relies on all that the heuristic was allowed to assume.
struct Algorithm {
    static constexpr const char* kind = "algorithm";
    const char* mark = kind;
    const std::string* shape;
    uint64_t workspace_bytes;
    Alignments alignments;
    uint32_t bias_alignment;
};

template <class State, class Opaque>
cublasStatus_t initialize(Opaque* opaque, const State& state, size_t bytes = sizeof(Opaque)) {
    static_assert(sizeof(State) <= sizeof(Opaque));
    require(opaque != nullptr && bytes == sizeof(Opaque), "cuBLASLt: no room was given for the {}", State::kind);
    new (opaque) State(state);
    return CUBLAS_STATUS_SUCCESS;
}

template <class State, class Opaque>
State& inside(Opaque* opaque) {
    auto* state = reinterpret_cast<State*>(opaque);
    require(state != nullptr && state->mark == State::kind, "cuBLASLt: the {} was never made, or has been destroyed",
            State::kind);
    return *state;
}

template <class State, class Opaque>
cublasStatus_t destroy(Opaque* opaque) {
    inside<State>(opaque).mark = nullptr;
    delete opaque;
    return CUBLAS_STATUS_SUCCESS;
}

struct Attribute {
    const void* buffer;
    size_t bytes;

    template <class T>
    T as(const char* name) const {
        require(buffer != nullptr && bytes == sizeof(T), "cuBLASLt: the attribute {} takes {} bytes, not {}", name,
                sizeof(T), bytes);
        T value;
        std::memcpy(&value, buffer, sizeof(T));
        return value;
    }
};

cudaDataType type_of(int32_t type) {
    require(type == CUDA_R_32F || type == CUDA_R_16BF || type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2,
            "cuBLASLt: data type {} is unsupported", type);
    return static_cast<cudaDataType>(type);
}

bool is_transpose(int32_t operation) {
    require(operation == CUBLAS_OP_N || operation == CUBLAS_OP_T, "cuBLASLt: operation {} is unsupported", operation);
    return operation == CUBLAS_OP_T;
}

// --- Checks

std::set<cublasLtHandle_t>& handles() {
    static auto& live = *new std::set<cublasLtHandle_t>;  // outlives the static objects that hold a handle
    return live;
}

void check_handle(cublasLtHandle_t handle) {
    require(handles().contains(handle), "cuBLASLt: the handle was never made, or has been destroyed");
    require(handle->device == current_device(), "cuBLASLt: the handle is for GPU {}, but GPU {} is current",
            handle->device, current_device());
}

MatmulShape checked_shape(const Operation& operation, std::array<cublasLtMatrixLayout_t, 4> layouts) {
    const auto matrix = [&](int index) { return inside<Layout>(layouts[index]).matrix; };
    const MatmulShape shape{matrix(0),
                            matrix(1),
                            matrix(2),
                            matrix(3),
                            operation.transpose_a,
                            operation.transpose_b,
                            operation.has_bias,
                            operation.fast_accumulation,
                            operation.a_scale != nullptr || operation.b_scale != nullptr};
    shape.check();
    require(!operation.has_bias || operation.bias != nullptr,
            "cuBLASLt: the BIAS epilogue has no bias pointer; the heuristic needs it too, for its alignment");
    return shape;
}

uint32_t alignment_of(const void* pointer, uint32_t most) {
    return uint32_t{1} << std::countr_zero(reinterpret_cast<uintptr_t>(pointer) | most);
}

void check_algorithm(const Algorithm& algorithm, const CublasMatmul& matmul, size_t workspace_bytes) {
    require(*algorithm.shape == matmul.shape.text(),
            "cublasLtMatmul: the algorithm was chosen for another problem ({}) than this ({})", *algorithm.shape,
            matmul.shape.text());
    require(workspace_bytes >= algorithm.workspace_bytes,
            "cublasLtMatmul: the workspace is too small: {} bytes, for an algorithm that was promised {}",
            workspace_bytes, algorithm.workspace_bytes);
    const auto check_alignment = [](const char* name, const void* pointer, uint32_t assumed) {
        require(alignment_of(pointer, assumed) == assumed,
                "cublasLtMatmul: {} is aligned to {} bytes, but the heuristic assumed {}", name,
                alignment_of(pointer, assumed), assumed);
    };
    check_alignment("A", matmul.a, algorithm.alignments[0]);
    check_alignment("B", matmul.b, algorithm.alignments[1]);
    check_alignment("C", matmul.c, algorithm.alignments[2]);
    check_alignment("D", matmul.d, algorithm.alignments[3]);
    if (matmul.shape.has_bias) check_alignment("the bias", matmul.bias, algorithm.bias_alignment);
}

// Rejects sharing even between streams that wait for each other, since results repeat only without it.
void claim_workspace(cublasLtHandle_t handle, const Region& region, cudaStream_t stream) {
    if (region.run_bytes == 0) return;
    require_live_memory(region, workspace_alignment, "cublasLtMatmul's workspace");
    bool known = false;
    for (const cublasLtContext* other : handles()) {
        for (const cublasLtContext::Workspace& taken : other->workspaces) {
            require(taken.stream == stream || !overlap(taken.region, region),
                    "cublasLtMatmul: two streams share a workspace");
            known |= other == handle && taken.region.start == region.start && taken.region.extent() == region.extent();
        }
    }
    if (!known) handle->workspaces.push_back({region, stream});
}

// With NaNs, and only at its ends: all of it would take longer than most matmuls.
void scribble(void* workspace, size_t bytes) {
    if (bytes == 0) return;
    const size_t end_bytes = std::min<size_t>(bytes, 16 << 10);
    std::memset(workspace, 0xff, end_bytes);
    std::memset(static_cast<char*>(workspace) + bytes - end_bytes, 0xff, end_bytes);
}

}  // namespace
}  // namespace titanite::simt

using namespace titanite::simt;

// --- The library. Its functions have C linkage from their declarations.

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char* cublasLtGetStatusName(cublasStatus_t status) {
    return status == CUBLAS_STATUS_SUCCESS ? "CUBLAS_STATUS_SUCCESS" : "a status that the stand-in never returns";
}

const char* cublasLtGetStatusString(cublasStatus_t status) { return cublasLtGetStatusName(status); }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    *handle = new cublasLtContext{current_device()};
    handles().insert(*handle);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    require(handles().erase(handle) == 1, "cuBLASLt: the handle was never made, or has been destroyed");
    require_no_pending_chain("cublasLtDestroy");
    cudaDeviceSynchronize();
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

// --- Layouts. As in the real library, their sizes are judged only when they are used.

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t bytes, cudaDataType type,
                                                 uint64_t rows, uint64_t columns, int64_t ld) {
    const MatrixLayout matrix{type_of(type), static_cast<int64_t>(rows), static_cast<int64_t>(columns), ld};
    return initialize(layout, Layout{.matrix = matrix}, bytes);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t ld) {
    *layout = new cublasLtMatrixLayoutOpaque_t;
    return cublasLtMatrixLayoutInit(*layout, type, rows, columns, ld);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy<Layout>(layout); }

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t which,
                                                const void* buffer, size_t bytes) {
    MatrixLayout& matrix = inside<Layout>(layout).matrix;
    const Attribute value{buffer, bytes};
    switch (which) {
        case CUBLASLT_MATRIX_LAYOUT_TYPE:
            matrix.type = type_of(value.as<int32_t>("TYPE"));
            break;
        case CUBLASLT_MATRIX_LAYOUT_ROWS:
            matrix.rows = value.as<int64_t>("ROWS");
            break;
        case CUBLASLT_MATRIX_LAYOUT_COLS:
            matrix.columns = value.as<int64_t>("COLS");
            break;
        case CUBLASLT_MATRIX_LAYOUT_LD:
            matrix.ld = value.as<int64_t>("LD");
            break;
        case CUBLASLT_MATRIX_LAYOUT_ORDER:
            require(value.as<int32_t>("ORDER") == CUBLASLT_ORDER_COL,
                    "cuBLASLt: any order but column-major is unsupported; epilogues refuse a row-major D");
            break;
        default:
            reject(fmt::format("cuBLASLt: layout attribute {} is unsupported", static_cast<int>(which)));
    }
    return CUBLAS_STATUS_SUCCESS;
}

// --- Matmul descriptors

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t descriptor, size_t bytes,
                                               cublasComputeType_t compute_type, cudaDataType_t scale_type) {
    require(compute_type == CUBLAS_COMPUTE_32F && scale_type == CUDA_R_32F,
            "cuBLASLt: compute type {} with scale type {} is unsupported; only COMPUTE_32F with R_32F is true fp32",
            static_cast<int>(compute_type), static_cast<int>(scale_type));
    return initialize(descriptor, Operation{}, bytes);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* descriptor, cublasComputeType_t compute_type,
                                        cudaDataType_t scale_type) {
    *descriptor = new cublasLtMatmulDescOpaque_t;
    return cublasLtMatmulDescInit(*descriptor, compute_type, scale_type);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t descriptor) { return destroy<Operation>(descriptor); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t descriptor, cublasLtMatmulDescAttributes_t which,
                                              const void* buffer, size_t bytes) {
    Operation& operation = inside<Operation>(descriptor);
    const Attribute value{buffer, bytes};
    switch (which) {
        case CUBLASLT_MATMUL_DESC_TRANSA:
            operation.transpose_a = is_transpose(value.as<int32_t>("TRANSA"));
            break;
        case CUBLASLT_MATMUL_DESC_TRANSB:
            operation.transpose_b = is_transpose(value.as<int32_t>("TRANSB"));
            break;
        case CUBLASLT_MATMUL_DESC_BIAS_POINTER:
            operation.bias = value.as<const void*>("BIAS_POINTER");
            break;
        case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER:
            operation.a_scale = value.as<const float*>("A_SCALE_POINTER");
            break;
        case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER:
            operation.b_scale = value.as<const float*>("B_SCALE_POINTER");
            break;
        case CUBLASLT_MATMUL_DESC_FAST_ACCUM:
            operation.fast_accumulation = value.as<int8_t>("FAST_ACCUM") != 0;
            break;
        case CUBLASLT_MATMUL_DESC_EPILOGUE: {
            const auto epilogue = value.as<uint32_t>("EPILOGUE");
            operation.has_bias = epilogue == CUBLASLT_EPILOGUE_BIAS;
            require(operation.has_bias || epilogue == CUBLASLT_EPILOGUE_DEFAULT, "cuBLASLt: epilogue {} is unsupported",
                    epilogue);
            break;
        }
        default:
            reject(fmt::format("cuBLASLt: matmul attribute {} is unsupported", static_cast<int>(which)));
    }
    return CUBLAS_STATUS_SUCCESS;
}

// --- Preferences

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t preference, size_t bytes) {
    return initialize(preference, Preference{}, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
    *preference = new cublasLtMatmulPreferenceOpaque_t;
    return cublasLtMatmulPreferenceInit(*preference);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
    return destroy<Preference>(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t which, const void* buffer,
                                                    size_t bytes) {
    Preference& wanted = inside<Preference>(preference);
    const Attribute value{buffer, bytes};
    switch (which) {
        case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES:
            wanted.workspace_bytes = value.as<uint64_t>("MAX_WORKSPACE_BYTES");
            break;
        case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK:
            wanted.reduction_schemes = value.as<uint32_t>("REDUCTION_SCHEME_MASK");
            break;
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES:
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES:
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES:
        case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: {
            const auto alignment = value.as<uint32_t>("MIN_ALIGNMENT");
            require(std::has_single_bit(alignment), "cuBLASLt: an alignment of {} is no power of two", alignment);
            wanted.alignments[which - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES] = alignment;
            break;
        }
        default:
            reject(fmt::format("cuBLASLt: preference attribute {} is unsupported", static_cast<int>(which)));
    }
    return CUBLAS_STATUS_SUCCESS;
}

// --- Matmuls

// Finds one algorithm, however many are asked for. It finds none, and still succeeds, for an alignment below the size
// of an element: that is one of the real library's two ways to fail.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int room,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
    check_handle(handle);
    require(room > 0 && results != nullptr && found != nullptr, "cuBLASLt: the heuristic has no room for a result");
    const Operation& operation = inside<Operation>(descriptor);
    const Preference& wanted = inside<Preference>(preference);
    const MatmulShape shape = checked_shape(operation, {a, b, c, d});
    require(shape.d.type == CUDA_R_32F ||
                (wanted.reduction_schemes & ~uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}) == 0,
            "cuBLASLt: split-K may keep partial sums in bf16 unless REDUCTION_SCHEME_MASK is COMPUTE_TYPE");

    std::fill_n(results, room, cublasLtMatmulHeuristicResult_t{.state = CUBLAS_STATUS_NOT_SUPPORTED});
    const Alignments& alignments = wanted.alignments;
    *found = std::min(alignments[0], alignments[1]) >= size_of(shape.a.type) &&
             std::min(alignments[2], alignments[3]) >= size_of(shape.d.type);
    if (*found == 0) return CUBLAS_STATUS_SUCCESS;

    static std::set<std::string> shapes;  // an algorithm has no room for its own
    results[0] = {.workspaceSize = wanted.workspace_bytes, .state = CUBLAS_STATUS_SUCCESS, .wavesCount = 1};
    return initialize(&results[0].algo, Algorithm{.shape = &*shapes.insert(shape.text()).first,
                                                  .workspace_bytes = wanted.workspace_bytes,
                                                  .alignments = alignments,
                                                  .bias_alignment = alignment_of(operation.bias, widest_load)});
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
    check_handle(handle);
    require(alpha != nullptr && beta != nullptr, "cublasLtMatmul: alpha or beta is null");
    const Operation& operation = inside<Operation>(descriptor);
    const CublasMatmul matmul{.shape = checked_shape(operation, {a_layout, b_layout, c_layout, d_layout}),
                              .alpha = *static_cast<const float*>(alpha),
                              .beta = *static_cast<const float*>(beta),
                              .a = a,
                              .b = b,
                              .c = c,
                              .bias = operation.bias,
                              .d = d,
                              .a_scale = operation.a_scale,
                              .b_scale = operation.b_scale};
    const Region workspace_region{workspace, static_cast<int64_t>(workspace_bytes)};
    check_algorithm(inside<const Algorithm>(algorithm), matmul, workspace_bytes);
    claim_workspace(handle, workspace_region, stream);
    matmul.check(workspace_region);
    enqueue(stream, "cublasLtMatmul", [matmul, workspace, workspace_bytes] {
        scribble(workspace, workspace_bytes);
        matmul.compute();
    });
    return CUBLAS_STATUS_SUCCESS;
}
