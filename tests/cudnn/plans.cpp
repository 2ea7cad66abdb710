// plans ARCHITECTURE HEADS KEY_HEADS HEAD_SIZE TOKENS SEQUENCES LONGEST [causal] [deterministic]
//
// Has the real cuDNN compile the forward and the backward of one attention, whose tensors lie as the model's do.
// For each it prints the scratch that it takes and the scratch that the operation declares.
#include <algorithm>
#include <limits>
#include <vector>

#include "kernels/cuda/cudnn_graph.h"

namespace titanite {
namespace {

// An H100 but for the architecture, which is what chooses the kernels.
std::string describe_gpu(int architecture) {
    return fmt::format(R"({{"deviceVer": {}, "deviceName": "described", "driverVer": 13000, "cudaDeviceId": 0,
        "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": 132, "warpSize": 32,
        "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448, "reservedSharedMemoryPerBlock": 1024,
        "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024,
        "maxThreadsPerSM": 2048, "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535],
        "totalGlobalMem": 85029158912, "l2CacheSize": 52428800, "smClockRateKHz": 1980000,
        "memClockRateKHz": 2619000}})",
                       10 * architecture);
}

void report(cuda::Cudnn& cudnn, const CudnnLayout& layout, const OpInfo& info) {
    const cuda::CudnnPlan& plan = cudnn.plan(layout.shape);
    if (!plan.graph) throw RunError("cuDNN declined {}: {}", info.name, plan.refusal);
    fmt::print("{{\"name\": \"{}\", \"workspace\": {}, \"taken\": {}, \"declared\": {}}}\n", info.name,
               plan.workspace_bytes, layout.workspace_at + plan.workspace_bytes, info.gpu_scratch_bytes);
}

void compile_plans(const std::vector<std::string>& words) {
    const auto number = [&](int index) { return std::stoi(words.at(index)); };
    const auto given = [&](const char* word) { return std::find(words.begin(), words.end(), word) != words.end(); };
    const int architecture = number(0);
    const int64_t heads = number(1);
    const int64_t q_width = heads * number(3);
    const int64_t k_width = int64_t{number(2)} * number(3);
    const int64_t tokens = number(4);

    Arena arena(nullptr, std::numeric_limits<int64_t>::max());
    const auto matrix = [&](int64_t columns) { return Tensor(arena, DType::bf16, tokens, columns); };
    const Tensor offsets(arena, DType::int32, number(5) + 1, 1);
    const Tensor qk = matrix(q_width + k_width);
    const Tensor qkv = matrix(q_width + 2 * k_width);
    const AttentionForward forward{matrix(q_width),
                                   Tensor(arena, DType::fp32, tokens, heads),
                                   qk.slice_columns(0, q_width),
                                   qk.slice_columns(q_width, k_width),
                                   qkv.slice_columns(q_width + k_width, k_width),
                                   {offsets, offsets, given("causal"), number(6)}};
    const Tensor dqkv = matrix(qkv.columns());
    const AttentionBackward backward{dqkv.slice_columns(0, q_width), dqkv.slice_columns(q_width, k_width),
                                     dqkv.slice_columns(q_width + k_width, k_width), matrix(q_width), forward};

    cuda::Cudnn cudnn(architecture, describe_gpu(architecture));
    const CudnnLayout forward_layout(forward, architecture);
    const CudnnLayout backward_layout(backward, architecture, given("deterministic"));
    cudnn.prepare({forward_layout.shape, backward_layout.shape}, 2);  // side by side, as before a run
    report(cudnn, forward_layout, forward.describe());
    report(cudnn, backward_layout, backward.describe());
}

}  // namespace
}  // namespace titanite

int main(int argc, char** argv) try {  // NOLINT(bugprone-exception-escape): printing the error is all that is left
    titanite::compile_plans({argv + 1, argv + argc});
    return 0;
} catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
}
