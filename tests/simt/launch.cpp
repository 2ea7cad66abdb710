// Loading and launching kernels, within the limits that a GPU sets.
#include <cuda_runtime.h>
#include <cxxabi.h>
#include <elf.h>
#include <sys/auxv.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>

#include "tests/simt/runtime.h"
#include "tests/simt/threads.h"

namespace titanite::simt {
namespace {

template <class T>
std::vector<T> read_array(std::ifstream& file, uint64_t offset, uint64_t bytes) {
    std::vector<T> items(bytes / sizeof(T));
    file.seekg(static_cast<std::streamoff>(offset));
    file.read(reinterpret_cast<char*>(items.data()), static_cast<std::streamsize>(bytes));
    require(file.good(), "the names of the kernels cannot be read from this program's file");
    return items;
}

// The program's own symbol table. dladdr would not do, since most kernels are private to their file.
class Symbols {
public:
    Symbols() {
        std::ifstream file("/proc/self/exe", std::ios::binary);
        const Elf64_Ehdr header = read_array<Elf64_Ehdr>(file, 0, sizeof(Elf64_Ehdr))[0];
        const auto sections = read_array<Elf64_Shdr>(file, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
        load_address_ = getauxval(AT_ENTRY) - header.e_entry;
        for (const Elf64_Shdr& section : sections) {
            if (section.sh_type != SHT_SYMTAB) continue;
            symbols_ = read_array<Elf64_Sym>(file, section.sh_offset, section.sh_size);
            names_ = read_array<char>(file, sections[section.sh_link].sh_offset, sections[section.sh_link].sh_size);
        }
    }

    // Such as "rms_norm<float>", without namespaces of ours or parameters.
    std::string name_of(const void* function) const {
        for (const Elf64_Sym& symbol : symbols_) {
            if (load_address_ + symbol.st_value != reinterpret_cast<uintptr_t>(function)) continue;
            char* plain = abi::__cxa_demangle(&names_[symbol.st_name], nullptr, nullptr, nullptr);
            if (plain == nullptr) continue;
            std::string name = plain;
            std::free(plain);
            for (const std::string_view noise :
                 {"void ", "(anonymous namespace)::", "titanite::", "cuda::", "simt::"}) {
                for (size_t at = 0; (at = name.find(noise)) != std::string::npos;) name.erase(at, noise.size());
            }
            return name.substr(0, name.rfind('('));
        }
        return fmt::format("the kernel at {}", function);
    }

private:
    uintptr_t load_address_;
    std::vector<Elf64_Sym> symbols_;
    std::vector<char> names_;
};

// builtins.h has the compiler open a kernel with one `nop` for each warp of its __launch_bounds__.
int most_threads_of(const void* function) {
    const auto* code = static_cast<const char*>(function);
    const std::string_view endbr64 = "\xf3\x0f\x1e\xfa";
    if (std::memcmp(code, endbr64.data(), endbr64.size()) == 0) code += endbr64.size();
    int warps = 0;
    while (code[warps] == '\x90') warps++;
    return warps > 0 ? 32 * warps : 1024;
}

struct Kernel {
    std::string name;
    int most_threads;
    int most_shared_bytes = default_shared_bytes;
};

// Each GPU loads a kernel, and is told its attributes, on its own.
Kernel& kernel_at(const void* function) {
    static const Symbols& symbols = *new Symbols;
    static auto& kernels = *new std::map<std::pair<int, const void*>, Kernel>;
    const auto [place, is_new] = kernels.try_emplace({current_device(), function});
    Kernel& kernel = place->second;
    if (is_new) {
        kernel = {symbols.name_of(function), most_threads_of(function)};
        require_no_pending_chain(fmt::format("Loading {} at its first use", kernel.name));
    }
    return kernel;
}

void check_shape(const cudaLaunchConfig_t& config, const Kernel& kernel) {
    const dim3 grid = config.gridDim;
    const dim3 block = config.blockDim;
    require(grid.y == 1 && grid.z == 1 && block.y == 1 && block.z == 1,
            "{}: only grids and blocks of one dimension are emulated", kernel.name);
    require(grid.x >= 1 && grid.x <= INT32_MAX, "{}: a grid of {} blocks cannot be launched", kernel.name, grid.x);
    require(block.x >= 1 && block.x <= 1024, "{}: a block of {} threads cannot be launched", kernel.name, block.x);
    require(static_cast<int>(block.x) <= kernel.most_threads, "{}: {} threads exceed its __launch_bounds__ of {}",
            kernel.name, block.x, kernel.most_threads);
    require(config.dynamicSmemBytes <= static_cast<size_t>(kernel.most_shared_bytes),
            "{}: {} bytes is too much shared memory. The kernel is allowed {}, and can opt in to {} on sm_{}",
            kernel.name, config.dynamicSmemBytes, kernel.most_shared_bytes, most_shared_bytes(), architecture());
}

int cluster_blocks_of(const cudaLaunchConfig_t& config, const Kernel& kernel) {
    if (config.numAttrs == 0) return 1;
    const auto& size = config.attrs[0].val.clusterDim;
    require(config.numAttrs == 1 && config.attrs[0].id == cudaLaunchAttributeClusterDimension && size.x >= 1 &&
                size.x <= most_cluster_blocks && size.y == 1 && size.z == 1,
            "{}: of launch attributes, only clusters of up to {} blocks are emulated", kernel.name,
            most_cluster_blocks);
    require(architecture() >= 90, "{}: sm_{} has no clusters", kernel.name, architecture());
    require(config.gridDim.x % size.x == 0, "{}: {} blocks are not whole clusters", kernel.name, config.gridDim.x);
    return static_cast<int>(size.x);
}

}  // namespace

void launch_kernel(const cudaLaunchConfig_t& config, const void* function, std::initializer_list<const void*> pointers,
                   std::function<void()> thread) {
    const Lock lock(runtime_mutex());
    const Kernel& kernel = kernel_at(function);
    check_shape(config, kernel);
    require(device_of(config.stream, kernel.name) == current_device(), "{} is on a stream of another GPU", kernel.name);
    int position = 1;
    for (const void* pointer : pointers) {
        require(pointer == nullptr || is_device_memory(pointer, 0) || is_pinned_memory(pointer, 0),
                "{}: argument {} ({}) is not device memory", kernel.name, position++, pointer);
    }
    Grid grid{&kernel.name,
              config.gridDim.x,
              static_cast<int>(config.blockDim.x),
              static_cast<int>(config.dynamicSmemBytes),
              cluster_blocks_of(config, kernel),
              std::move(thread)};
    enqueue(config.stream, kernel.name, [queued = std::move(grid)] { run_grid(queued); });
}

}  // namespace titanite::simt

using namespace titanite::simt;

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
    const Lock lock(runtime_mutex());
    const Kernel& kernel = kernel_at(function);
    *attributes = {};
    attributes->ptxVersion = architecture() == 90 ? 90 : 80;
    attributes->maxThreadsPerBlock = kernel.most_threads;
    attributes->maxDynamicSharedSizeBytes = kernel.most_shared_bytes;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
    const Lock lock(runtime_mutex());
    Kernel& kernel = kernel_at(function);
    if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) return cudaSuccess;
    require(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize,
            "cudaFuncSetAttribute: attribute {} is not emulated", static_cast<int>(attribute));
    require(value >= 0 && value <= most_shared_bytes(),
            "{}: {} bytes is too much shared memory for sm_{}, which has {}", kernel.name, value, architecture(),
            most_shared_bytes());
    kernel.most_shared_bytes = value;
    return cudaSuccess;
}
