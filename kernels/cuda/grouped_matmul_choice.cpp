// Whether the experts' products go to Hopper's kernel. It must first give the other kernel's results on this very GPU.
#include "core/log.h"
#include "core/random.h"
#include "kernels/cuda/grouped_matmul.h"
#include "kernels/cuda/tensor_map.h"

namespace titanite::cuda {
namespace {

// Small whole numbers, whose sums are exact in any order. So the kernels must agree to the bit.
Tensor whole_numbers(Gpu& gpu, DType dtype, int64_t rows, int64_t columns) {
    const Tensor tensor = gpu.scratch(dtype, rows, columns);
    const Random random(columns, "whole numbers");
    with_float_type(dtype, [&]<class T>(T) {
        std::vector<T> values(tensor.size());
        for (size_t i = 0; i < values.size(); i++) values[i] = narrow<T>(static_cast<float>(random.bits(i) % 7) - 3);
        gpu.upload(tensor, values.data(), tensor.bytes());
    });
    return tensor;
}

// An expert with one row, one with none, and one with more than a job's. The widths end inside a box.
std::vector<std::byte> result_of(Gpu& gpu, bool by_sm90, Product product, bool add) {
    constexpr int32_t bounds[]{0, 1, 1, 271};
    constexpr int64_t experts = 3, rows = bounds[experts], inputs = 264, outputs = 72;
    const Tensor offsets = gpu.scratch(DType::int32, experts + 1);
    gpu.upload(offsets, bounds, sizeof(bounds));
    const Tensor x = whole_numbers(gpu, DType::bf16, rows, inputs);
    const Tensor y = whole_numbers(gpu, DType::bf16, rows, outputs);
    const Tensor w =
        whole_numbers(gpu, product == Product::at_b ? DType::fp32 : DType::bf16, experts * outputs, inputs);
    const GroupedMatmul op = product == Product::a_bt  ? GroupedMatmul{y, x, w, product, offsets}
                             : product == Product::a_b ? GroupedMatmul{x, y, w, product, offsets}
                                                       : GroupedMatmul{w, y, x, product, offsets, add};
    by_sm90 ? grouped_matmul_sm90(gpu, op) : grouped_matmul_sm80(gpu, op);
    std::vector<std::byte> result(op.out.bytes());
    gpu.download(result.data(), op.out);
    return result;
}

// Empty if there is none.
std::string obstacle(Gpu& gpu) try {
    if (!is_built_for_sm90()) return "this build has no code for sm_90. Build with `make CUDA_ARCHS=90`";
    for (const auto& [product, add] :
         {std::pair{Product::a_bt, false}, {Product::a_b, false}, {Product::at_b, false}, {Product::at_b, true}}) {
        if (result_of(gpu, true, product, add) != result_of(gpu, false, product, add))
            return "Hopper's kernel gave a wrong result. This is a fault in titanite; please report it";
    }
    return "";
} catch (const RunError& error) {  // if it was a fault in the kernel, the GPU's next work fails too
    return fmt::format("{}. A build with `make CUDA_ARCHS=80` leaves Hopper's kernel out", error.what());
}

struct Trial {
    explicit Trial(Gpu& gpu) {
        const std::vector<Watcher*> watchers = std::exchange(gpu.watchers, {});  // this is no part of a step
        const std::string reason = obstacle(gpu);
        gpu.watchers = watchers;
        passed = reason.empty();
        if (!passed) log::warning("the experts' matmuls fall back to the slower kernel for sm_80: " + reason);
    }

    bool passed;
};

}  // namespace

bool prefers_sm90(Gpu& gpu, const GroupedMatmul& op) {
    return gpu.facts().architecture == 90 && op.a.dtype() == DType::bf16 && suits_tma(op.out) && suits_tma(op.a) &&
           suits_tma(op.b) && gpu.library<Trial>().passed;
}

}  // namespace titanite::cuda
