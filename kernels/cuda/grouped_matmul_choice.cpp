// Whether the experts' matmuls go to Hopper's kernel. It must first give the other kernel's results on this very GPU.
#include "core/log.h"
#include "core/random.h"
#include "kernels/cuda/grouped_matmul.h"
#include "kernels/cuda/tensor_map.h"

namespace titanite::cuda {
namespace {

// Small whole numbers, whose sums are exact in any order. So the kernels must agree to the bit.
Tensor whole_numbers(Gpu& gpu, DType dtype, int64_t height, int64_t columns) {
    const Tensor tensor = gpu.scratch(dtype, height, columns);
    const Random random(columns, "whole numbers");
    with_float_type(dtype, [&]<class T>(T) {
        std::vector<T> values(tensor.size());
        for (size_t i = 0; i < values.size(); i++) values[i] = narrow<T>(static_cast<float>(random.bits(i) % 7) - 3);
        gpu.upload(tensor, values.data(), tensor.bytes());
    });
    return tensor;
}

// An expert with one row, one with none, and one with more than a job's. The widths end inside a box.
constexpr int32_t bounds[]{0, 1, 1, 271};
constexpr int64_t experts = 3, rows = bounds[experts], inputs = 264, outputs = 72;

Tensor trial_offsets(Gpu& gpu) {
    const Tensor offsets = gpu.scratch(DType::int32, experts + 1);
    gpu.upload(offsets, bounds, sizeof(bounds));
    return offsets;
}

std::vector<std::byte> result_of(Gpu& gpu, bool by_sm90, MatmulForm form, bool add) {
    const Tensor offsets = trial_offsets(gpu);
    const Tensor x = whole_numbers(gpu, DType::bf16, rows, inputs);
    const Tensor y = whole_numbers(gpu, DType::bf16, rows, outputs);
    const Tensor w =
        whole_numbers(gpu, form == MatmulForm::at_b ? DType::fp32 : DType::bf16, experts * outputs, inputs);
    const GroupedMatmul op = form == MatmulForm::a_bt  ? GroupedMatmul{y, x, w, form, offsets}
                             : form == MatmulForm::a_b ? GroupedMatmul{x, y, w, form, offsets}
                                                       : GroupedMatmul{w, y, x, form, offsets, add};
    by_sm90 ? grouped_matmul_sm90(gpu, op) : grouped_matmul_sm80(gpu, op);
    std::vector<std::byte> result(op.out.bytes());
    gpu.download(result.data(), op.out);
    return result;
}

// Each token has two choices, of which all but one have a slot.
std::vector<std::byte> gate_up_result_of(Gpu& gpu, bool fused) {
    std::vector<int32_t> places(rows + 1);
    for (int32_t choice = 0; choice <= rows; choice++) places[choice] = choice * 5 % (rows + 1) - 1;
    const Tensor slots = gpu.scratch(DType::int32, (rows + 1) / 2, 2);
    gpu.upload(slots, places.data(), slots.bytes());
    const Tensor both = whole_numbers(gpu, DType::bf16, rows, 3 * outputs);
    const ExpertGateUp op{both.slice_columns(0, outputs),
                          both.slice_columns(outputs, 2 * outputs),
                          whole_numbers(gpu, DType::bf16, slots.rows(), inputs),
                          whole_numbers(gpu, DType::bf16, experts * 2 * outputs, inputs),
                          trial_offsets(gpu),
                          whole_numbers(gpu, DType::fp32, slots.rows(), 2),
                          {slots}};
    fused ? expert_gate_up_fused(gpu, op) : expert_gate_up_unfused(gpu, op);
    std::vector<std::byte> result(both.bytes());
    gpu.download(result.data(), both);
    return result;
}

constexpr const char* wrong = "Hopper's kernel gave a wrong result. This is a fault in titanite; please report it";

// Each of these two is empty if there is none.
std::string obstacle_to_matmul(Gpu& gpu) {
    if (!is_built_for_sm90()) return "this build has no code for sm_90. Build with `make CUDA_ARCHS=90`";
    for (const auto& [form, add] : {std::pair{MatmulForm::a_bt, false},
                                    {MatmulForm::a_b, false},
                                    {MatmulForm::at_b, false},
                                    {MatmulForm::at_b, true}}) {
        if (result_of(gpu, true, form, add) != result_of(gpu, false, form, add)) return wrong;
    }
    return "";
}

std::string obstacle_to_fusion(Gpu& gpu) {
    return gate_up_result_of(gpu, true) != gate_up_result_of(gpu, false) ? wrong : "";
}

bool passes(Gpu& gpu, std::string (*obstacle)(Gpu&), const char* otherwise) {
    const std::vector<Watcher*> watchers = std::exchange(gpu.watchers, {});  // this is no part of a step
    std::string reason;
    try {
        reason = obstacle(gpu);
    } catch (const RunError& error) {  // if it was a fault in the kernel, the GPU's next work fails too
        reason = fmt::format("{}. A build with `make CUDA_ARCHS=80` leaves Hopper's kernel out", error.what());
    }
    gpu.watchers = watchers;
    if (!reason.empty()) log::warning(fmt::format("{}: {}", otherwise, reason));
    return reason.empty();
}

struct Trial {
    explicit Trial(Gpu& gpu)
        : passed(passes(gpu, obstacle_to_matmul, "the experts' matmuls fall back to the slower kernel for sm_80")) {}

    bool passed;
};

struct FusionTrial {
    explicit FusionTrial(Gpu& gpu)
        : passed(passes(gpu, obstacle_to_fusion, "the experts' gather and SwiGLU fall back to kernels of their own")) {}

    bool passed;
};

}  // namespace

bool prefers_sm90(Gpu& gpu, const GroupedMatmul& op) {
    return gpu.facts().architecture == 90 && op.a.dtype() == DType::bf16 && suits_tma(op.out) && suits_tma(op.a) &&
           suits_tma(op.b) && gpu.library<Trial>().passed;
}

bool prefers_sm90(Gpu& gpu, const ExpertGateUp& op) {
    const auto suits = [](const Tensor& tensor) { return !tensor || suits_tma(tensor); };
    return gpu.facts().architecture == 90 && op.can_fuse() && suits(op.hidden) && suits(op.gate_up) && suits(op.x) &&
           suits(op.matrices) && gpu.library<Trial>().passed && gpu.library<FusionTrial>().passed;
}

}  // namespace titanite::cuda
