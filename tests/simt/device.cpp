// The emulated machine: its settings, its driver and GPUs, and the runtime's errors.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <utility>

#include "tests/simt/runtime.h"

namespace titanite::simt {
namespace {

#ifdef __SANITIZE_ADDRESS__
// The arena tells ASan of a freed tensor at once, so the kernels that use it must have run by then.
constexpr const char* default_streams = "eager";
#else
constexpr const char* default_streams = "late";
#endif

thread_local int chosen_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

std::string variable(const std::string& name, const char* fallback) {
    const char* text = std::getenv(("TITANITE_SIMT_" + name).c_str());
    return text != nullptr && *text != 0 ? text : fallback;
}

std::string choice(const std::string& name, std::initializer_list<std::string_view> choices, const char* fallback) {
    std::string text = variable(name, fallback);
    std::string list;
    for (const std::string_view known : choices) {
        if (text == known) return text;
        list += fmt::format(" {}", known);
    }
    reject(fmt::format("TITANITE_SIMT_{} is \"{}\", which is none of:{}", name, text, list));
}

int64_t number(const std::string& name, const char* fallback, int64_t most) {
    const std::string text = variable(name, fallback);
    char* end = nullptr;
    const int64_t value = std::strtoll(text.c_str(), &end, 10);
    const std::string_view unit = end;
    const int shift = unit == "K" ? 10 : unit == "M" ? 20 : unit == "G" ? 30 : 0;
    require(end != text.c_str() && (unit.empty() || shift > 0) && value >= 0 && value <= most >> shift,
            "TITANITE_SIMT_{} is \"{}\", but must be a whole number from 0 to {}, perhaps with K, M or G", name, text,
            most);
    return value << shift;
}

// As in CUDA, the list ends at the first entry that names no GPU.
std::vector<int> visible_gpus(int present) {
    std::vector<int> gpus;
    const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
    if (list == nullptr) {
        gpus.resize(present);
        std::iota(gpus.begin(), gpus.end(), 0);
        return gpus;
    }
    for (char* end = nullptr;; list = end + (*end == ',' ? 1 : 0)) {
        const int64_t gpu = std::strtol(list, &end, 10);
        if (end == list || gpu < 0 || gpu >= present) return gpus;
        gpus.push_back(static_cast<int>(gpu));
    }
}

// Why the GPU cannot be used, if it cannot.
cudaError_t reach(int device) {
    if (settings().driver == "stub") return fail(cudaErrorStubLibrary);
    if (settings().driver != "current") return fail(cudaErrorInsufficientDriver);
    if (settings().gpus.empty()) return fail(cudaErrorNoDevice);
    return device >= 0 && std::cmp_less(device, settings().gpus.size()) ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

std::pair<const char*, const char*> describe(cudaError_t error) {
    switch (error) {
        case cudaSuccess:
            return {"cudaSuccess", "no error"};
        case cudaErrorMemoryAllocation:
            return {"cudaErrorMemoryAllocation", "out of memory"};
        case cudaErrorStubLibrary:
            return {"cudaErrorStubLibrary", "the driver is a stub"};
        case cudaErrorInsufficientDriver:
            return {"cudaErrorInsufficientDriver", "the driver is missing or too old"};
        case cudaErrorNoDevice:
            return {"cudaErrorNoDevice", "there is no GPU"};
        case cudaErrorInvalidDevice:
            return {"cudaErrorInvalidDevice", "there is no GPU with that number"};
        case cudaErrorNotReady:
            return {"cudaErrorNotReady", "the work is not yet done"};
        default:
            return {"cudaErrorUnknown", "an error that the emulator never returns"};
    }
}

}  // namespace

void reject(const std::string& message) {
    std::fflush(stdout);
    std::fputs(("simt: " + message + "\n").c_str(), stderr);
    _exit(fault_status);
}

const Settings& settings() {
    static const Settings& read =
        *new Settings{// never freed, since a stream may outlive main()
                      .seed = static_cast<uint64_t>(number("SEED", "0", INT64_MAX)),
                      .gpus = visible_gpus(static_cast<int>(number("GPUS", "8", 64))),
                      .architecture = std::stoi(choice("ARCH", {"75", "80", "86", "89", "90", "100", "120"}, "90")),
                      .memory = number("MEMORY", "4G", int64_t{1} << 40),
                      .eager = choice("STREAMS", {"late", "eager"}, default_streams) == "eager",
                      .driver = choice("DRIVER", {"current", "old", "stub", "none"}, "current"),
                      .broken = variable("BREAK", ""),
                      .log = variable("LOG", "")};
    return read;
}

void log_call(std::string_view kind, std::string_view name) {
    if (settings().log.empty()) return;
    const char* rank = std::getenv("PMIX_RANK");
    static std::FILE* const file = std::fopen((settings().log + (rank != nullptr ? rank : "0")).c_str(), "w");
    require(file != nullptr, "TITANITE_SIMT_LOG: cannot write {}", settings().log);
    fmt::print(file, "{}: {}\n", kind, name);
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

int current_device() {
    require(reach(chosen_device) == cudaSuccess, "a GPU is used, but {}", describe(last_error).second);
    return chosen_device;
}

int architecture() { return settings().architecture; }

int most_shared_bytes() {
    const int sm = architecture();
    return (sm == 90 || sm == 100 ? 227 : sm == 80 ? 163 : sm == 75 ? 64 : 99) << 10;
}

}  // namespace titanite::simt

using namespace titanite::simt;

cudaError_t cudaGetDeviceCount(int* count) {
    const cudaError_t status = reach(0);
    if (status == cudaSuccess) *count = static_cast<int>(settings().gpus.size());
    return status;
}

cudaError_t cudaSetDevice(int device) {
    const cudaError_t status = reach(device);
    if (status == cudaSuccess) chosen_device = device;
    return status;
}

cudaError_t cudaGetDevice(int* device) {
    *device = chosen_device;
    return reach(chosen_device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    if (const cudaError_t status = reach(device); status != cudaSuccess) return status;
    *properties = {};
    std::snprintf(properties->name, sizeof(properties->name), "Emulated GPU (sm_%d)", architecture());
    std::snprintf(properties->uuid.bytes, sizeof(properties->uuid.bytes), "emulated %d", settings().gpus[device] % 100);
    properties->pciBusID = settings().gpus[device];
    properties->major = architecture() / 10;
    properties->minor = architecture() % 10;
    properties->multiProcessorCount = static_cast<int>(std::max<int64_t>(1, number("SMS", "4", 1024)));
    properties->totalGlobalMem = settings().memory;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = 1024;
    properties->sharedMemPerBlock = default_shared_bytes;
    properties->sharedMemPerBlockOptin = most_shared_bytes();
    properties->l2CacheSize = 1 << 20;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
    cudaDeviceProp properties{};
    if (const cudaError_t status = cudaGetDeviceProperties(&properties, device); status != cudaSuccess) return status;
    const std::pair<cudaDeviceAttr, int> known[]{{cudaDevAttrComputeCapabilityMajor, properties.major},
                                                 {cudaDevAttrComputeCapabilityMinor, properties.minor},
                                                 {cudaDevAttrMultiProcessorCount, properties.multiProcessorCount},
                                                 {cudaDevAttrL2CacheSize, properties.l2CacheSize},
                                                 {cudaDevAttrMaxSharedMemoryPerBlockOptin, most_shared_bytes()}};
    for (const auto& entry : known) {
        if (entry.first != attribute) continue;
        *value = entry.second;
        return cudaSuccess;
    }
    reject(fmt::format("cudaDeviceGetAttribute: attribute {} is not emulated", static_cast<int>(attribute)));
}

cudaError_t cudaDriverGetVersion(int* version) {
    const std::string& driver = settings().driver;
    *version = driver == "current" ? CUDART_VERSION : driver == "old" ? 11040 : 0;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

// The lack of a driver is an error that does not go away.
cudaError_t cudaGetLastError() {
    return settings().driver == "current" ? std::exchange(last_error, cudaSuccess) : reach(0);
}

const char* cudaGetErrorName(cudaError_t error) { return describe(error).first; }
const char* cudaGetErrorString(cudaError_t error) { return describe(error).second; }
