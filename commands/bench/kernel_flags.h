// Which kernels, types and sizes `check` and `microbench` try, given their flags and their device.
#pragma once

#include "commands/flags/settings.h"
#include "kernels/bench/cases.h"
#include "kernels/fp8.h"

namespace titanite {

// A CPU is not, nor is the emulator with its handful of multiprocessors. Even a slice of a real GPU is.
inline bool is_large(const Device& device) {
    return device.gpu() != nullptr && device.gpu()->facts().multiprocessors > 8;
}

// A CPU imitates it.
inline bool has_fp8(const Device& device) {
    return device.gpu() == nullptr || device.gpu()->facts().architecture >= first_architecture_with_fp8;
}

// On a GPU, what --attention names. For `auto` that is our own kernels, and cuDNN's where training would take them.
bench::Implementations attention_to_try(const Device& device);

std::vector<DType> dtypes_to_try(const KernelSettings& settings);

// By --kernel.
bool is_picked(const KernelSettings& settings, const std::string& name);
bool is_picked(const KernelSettings& settings, const bench::Case& candidate);
void require_known_kernels(const KernelSettings& settings, const std::vector<bench::Case>& cases,
                           const std::vector<std::string>& other_names = {});

}  // namespace titanite
