#include "kernels/cuda/tensor_map.h"

#include "kernels/cuda/runtime.h"

namespace titanite::cuda {
namespace {

// It is the driver's. Asking the runtime for it lets the program start on a machine that has no driver.
auto find_encoder() {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "finding TMA");
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault), "finding TMA");
#endif
    EXPECT(function != nullptr);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

bool suits_tma(const Tensor& matrix) {
    const int64_t element = size_of(matrix.dtype());
    return matrix.size() > 0 &&
           (reinterpret_cast<intptr_t>(matrix.address()) | matrix.stride() * element | matrix.columns() * element) %
                   16 ==
               0;
}

CUtensorMap ragged_map(const Tensor& matrix, int box_rows) {
    static const auto encode = find_encoder();
    const auto element = static_cast<cuuint32_t>(size_of(matrix.dtype()));
    const cuuint64_t row_bytes = matrix.stride() * element;
    const cuuint64_t sizes[]{static_cast<cuuint64_t>(matrix.columns()), far, INT32_MAX, INT32_MAX};
    const cuuint64_t strides[]{row_bytes, row_bytes, (1ULL << 34) - row_bytes};
    const cuuint32_t box[]{box_row_bytes / element, static_cast<cuuint32_t>(box_rows), 1, 1};
    const cuuint32_t steps[]{1, 1, 1, 1};
    CUtensorMap map;
    const CUresult status =
        encode(&map, matrix.dtype() == DType::bf16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
               4, matrix.address(), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
        throw RunError("the driver refused a tensor map for {} x {}, with error {}", matrix.rows(), matrix.columns(),
                       static_cast<int>(status));
    }
    return map;
}

}  // namespace titanite::cuda
