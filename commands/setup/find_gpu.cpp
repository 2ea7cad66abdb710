#include "commands/setup/find_gpu.h"

#include <dlfcn.h>

#include <cstdlib>

#include "core/files.h"
#include "kernels/attention.h"
#include "kernels/cuda/gpu.h"
#include "kernels/delta_rule.h"
#include "kernels/fp8.h"

namespace titanite {
namespace {

constexpr const char* driver_library = "libcuda.so.1";

// Asks the driver itself, which needs no part of the CUDA Toolkit.
bool driver_sees_a_gpu() {
    void* driver = dlopen(driver_library, RTLD_LAZY);
    if (driver == nullptr) return false;
    const auto start = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
    const auto count = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
    int found = 0;
    return start != nullptr && count != nullptr && start(0) == 0 && count(&found) == 0 && found > 0;
}

// Why there is no GPU for this rank; empty if there is one, whether or not it can be used.
std::string why_no_gpu() {
    if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
        const std::string_view list = visible;  // the last is what Slurm writes for a job without GPUs
        if (list.empty() || list.starts_with('-') || list == "NoDevFiles") return "CUDA_VISIBLE_DEVICES hides all GPUs";
    }
    if (driver_sees_a_gpu()) return "";
    if constexpr (built_with_cuda) {
        try {
            Gpu::count();
        } catch (const NoGpuError& error) {
            // A container may be given the devices, and not the driver's library.
            const bool lacks_library = dlopen(driver_library, RTLD_LAZY) == nullptr;
            if (std::error_code unreadable; !lacks_library || !fs::exists("/dev/nvidia0", unreadable))
                return error.what();
        } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): opening the GPU says what is wrong
        }
        return "";
    }
    return "this build has no CUDA back end";
}

[[maybe_unused]] void check_head_sizes(const ModelConfig& config) {
    const int64_t largest =
        std::max(config.decoder.head_size, config.vision ? config.vision->width / config.vision->heads : 0);
    if (largest > largest_gpu_head)
        throw InputError("this model has heads of size {}, and a GPU takes up to {}", largest, largest_gpu_head);
    if (const auto& heads = config.decoder.delta_net; heads && heads->key_size > largest_gpu_delta_key) {
        throw InputError("this model's delta net has keys of size {}, and a GPU takes up to {}", heads->key_size,
                         largest_gpu_delta_key);
    }
}

std::unique_ptr<Device> open_gpu([[maybe_unused]] const MachineSettings& settings, [[maybe_unused]] int place_on_host,
                                 [[maybe_unused]] const ModelSpec* spec) {
    if constexpr (built_with_cuda) {
        const int count = Gpu::count();
        if (spec != nullptr) check_head_sizes(spec->config);
        auto gpu = std::make_unique<Gpu>(place_on_host % count, settings.gpu);
        if (spec != nullptr && spec->tuning.fp8) require_fp8(gpu->facts().name, gpu->facts().architecture);
        return gpu;
    }
    throw InputError("this build has no CUDA back end");
}

// The flag that only a GPU can satisfy; empty if there is none.
std::string demand_for_gpu(const MachineSettings& settings) {
    if (settings.device == Backend::cuda) return "--device cuda";
    if (settings.gpu.attention == AttentionKernels::cudnn) return "--attention cudnn";
    return settings.by_nccl == true ? "--transport nccl" : "";
}

}  // namespace

void require_fp8(const std::string& gpu, int architecture) {
    if (architecture >= first_architecture_with_fp8) return;
    throw InputError("--fp8 needs a GPU of sm_{} (Ada) or later, and {} is sm_{}; leave the flag out",
                     first_architecture_with_fp8, gpu, architecture);
}

DType usual_dtype(const MachineSettings& settings, Command command, const World& world) {
    const bool on_gpu =
        settings.device != Backend::cpu && (command == Command::plan || !demand_for_gpu(settings).empty() ||
                                            std::ranges::max(world.all_gather_values<int>(why_no_gpu().empty())) > 0);
    return on_gpu ? DType::bf16 : DType::fp32;
}

GpuSearch find_gpu(const MachineSettings& settings, const World& world, int place_on_host, const ModelSpec* spec) {
    const std::string demand = demand_for_gpu(settings);
    if (settings.device == Backend::cpu) {
        if (!demand.empty()) throw InputError("{} is for a GPU, and --device is cpu", demand);
        return {};
    }
    if (settings.gpu.attention == AttentionKernels::cudnn && spec != nullptr && spec->dtype != DType::bf16)
        throw InputError("--attention cudnn needs --dtype bf16; for fp32 there is --attention native");

    GpuSearch search{.why_not = why_no_gpu()};
    const bool present = search.why_not.empty();
    try {
        if (present) search.gpu = open_gpu(settings, place_on_host, spec);
    } catch (const std::runtime_error& error) {  // also a lack of memory, on a GPU that others are using
        search.why_not = error.what();
    }
    const std::vector<std::string> reasons = world.all_gather(search.why_not);
    const bool any_present = std::ranges::max(world.all_gather_values<int>(present)) > 0;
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
    if (any_present)
        throw InputError("cannot use the GPU: {}{}\nTo run without it, pass --device cpu", *lacking, remedy);
    return search;
}

}  // namespace titanite
