#include "commands/bench/kernel_flags.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "kernels/cudnn_layout.h"

namespace titanite {
namespace {

bool matches(const std::string& glob, const std::string& name) { return fnmatch(glob.c_str(), name.c_str(), 0) == 0; }

}  // namespace

bench::Implementations attention_to_try(const Device& device) {
    const Gpu* gpu = device.gpu();
    if (gpu == nullptr) return {std::nullopt};
    if (gpu->settings.attention != AttentionKernels::automatic) return {gpu->settings.attention};
    if (prefers_cudnn(gpu->facts().architecture)) return {AttentionKernels::native, AttentionKernels::cudnn};
    return {AttentionKernels::native};
}

std::vector<DType> dtypes_to_try(const KernelSettings& settings) {
    return settings.dtype ? std::vector{*settings.dtype} : std::vector{DType::fp32, DType::bf16};
}

bool is_picked(const KernelSettings& settings, const std::string& name) {
    return settings.globs.empty() || std::any_of(settings.globs.begin(), settings.globs.end(),
                                                 [&](const std::string& glob) { return matches(glob, name); });
}

bool is_picked(const KernelSettings& settings, const bench::Case& candidate) {
    return is_picked(settings, candidate.kernel) || is_picked(settings, candidate.name());
}

void require_known_kernels(const KernelSettings& settings, const std::vector<bench::Case>& cases,
                           const std::vector<std::string>& other_names) {
    std::set<std::string> names(other_names.begin(), other_names.end());
    for (const bench::Case& known : cases) names.insert({known.kernel, known.name()});
    for (const std::string& glob : settings.globs) {
        if (std::none_of(names.begin(), names.end(), [&](const std::string& name) { return matches(glob, name); }))
            throw InputError("--kernel {:.80} matches none of {}", glob, fmt::join(names, ", "));
    }
}

}  // namespace titanite
