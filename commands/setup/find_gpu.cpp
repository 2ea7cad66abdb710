#include "commands/setup/find_gpu.h"

#include <dlfcn.h>

#include "core/log.h"
#include "kernels/cuda/gpu.h"

namespace titanite {
namespace {

// Asks the driver itself, which needs no part of the CUDA Toolkit.
bool driver_sees_a_gpu() {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (driver == nullptr) return false;
    const auto start = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
    const auto count = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
    int found = 0;
    return start != nullptr && count != nullptr && start(0) == 0 && count(&found) == 0 && found > 0;
}

[[maybe_unused]] void check_head_sizes(const ModelConfig& config) {
    const int64_t largest =
        std::max(config.decoder.head_size, config.vision ? config.vision->width / config.vision->heads : 0);
    if (largest > Gpu::largest_head)
        throw InputError("this model has heads of size {}, and a GPU takes up to {}", largest, Gpu::largest_head);
}

std::unique_ptr<Device> open_gpu([[maybe_unused]] const Options& options, [[maybe_unused]] int place_on_host,
                                 [[maybe_unused]] const ModelSpec* spec) {
    if constexpr (built_with_cuda) {
        const int count = Gpu::count();
        if (spec != nullptr) check_head_sizes(spec->config);
        const AttentionKernels attention = options.attention == "cudnn"    ? AttentionKernels::cudnn
                                           : options.attention == "native" ? AttentionKernels::native
                                                                           : AttentionKernels::automatic;
        return std::make_unique<Gpu>(place_on_host % count, GpuSettings{attention, options.deterministic});
    }
    throw InputError("this build has no CUDA back end");
}

// The flag that only a GPU can satisfy; empty if there is none.
std::string demand_for_gpu(const Options& options) {
    if (options.device == "cuda") return "--device cuda";
    if (options.attention == "cudnn") return "--attention cudnn";
    return options.transport == "nccl" ? "--transport nccl" : "";
}

}  // namespace

GpuSearch find_gpu(const Options& options, const World& world, int place_on_host, const ModelSpec* spec) {
    const std::string demand = demand_for_gpu(options);
    if (options.device == "cpu") {
        if (!demand.empty()) throw InputError("{} is for a GPU, and --device is cpu", demand);
        return {};
    }
    if (options.attention == "cudnn" && spec != nullptr && spec->dtype != DType::bf16)
        throw InputError("--attention cudnn needs --dtype bf16; for fp32 there is --attention native");

    GpuSearch search;
    try {
        search.gpu = open_gpu(options, place_on_host, spec);
    } catch (const InputError& error) {
        search.why_not = error.what();
    }
    const std::vector<std::string> reasons = world.all_gather(search.why_not);
    const auto lacking = std::find_if(reasons.begin(), reasons.end(), [](const auto& why) { return !why.empty(); });
    if (lacking == reasons.end()) return search;
    // One broken host must not put a whole cluster on its CPUs.
    if (std::count(reasons.begin(), reasons.end(), "") > 0) {
        throw InputError(
            "rank {} has no CUDA GPU, though others have: {}. Mend or leave out its host, or use --device cpu",
            lacking - reasons.begin(), *lacking);
    }
    const std::string remedy = built_with_cuda ? "" : ". Build again where `make` finds CUDA; see docs/building.md";
    if (!demand.empty()) throw InputError("{} needs a CUDA GPU, but {}{}", demand, *lacking, remedy);
    if (driver_sees_a_gpu()) log::warning(fmt::format("THIS HOST'S GPU WILL STAY IDLE: {}{}", *lacking, remedy));
    return search;
}

}  // namespace titanite
