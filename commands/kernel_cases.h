// Which cases `check`, `microbench` and `train` run: those of a model's shapes, and those that the flags pick.
#pragma once

#include "commands/options.h"
#include "kernels/bench/cases.h"
#include "model/config.h"

namespace titanite {

// How much of a model's work to take. The limits cut it further, for a reference to be quick.
struct KernelWorkload {
    int64_t tokens;              // and as many patches
    int64_t longest;             // of a sample; an image has up to half as many patches
    int64_t most_labels = 4096;  // as many as the head takes at once
    int64_t most_inputs = INT64_MAX;
    int64_t most_outputs = INT64_MAX;  // and rows of the embedding
    int64_t most_experts = INT64_MAX;
    bool uneven_too = false;  // adds attention over one long sample among many short ones
};

// The operations of a training step. Whatever the sizes, they are the same ones in the same order.
std::vector<bench::Case> cases_of_model(const ModelConfig& config, const KernelWorkload& workload,
                                        const bench::Implementations& attention);

// A CPU is not, nor is the emulator with its handful of multiprocessors. Even a slice of a real GPU is.
inline bool is_large(const Device& device) {
    return device.gpu() != nullptr && device.gpu()->facts().multiprocessors > 8;
}

// On a GPU, what --attention names. For `auto` that is our own kernels, and cuDNN's where training would take them.
bench::Implementations attention_to_try(const Device& device);

std::vector<DType> dtypes_to_try(const Options& options);
const char* name_of(DType dtype);

// By --kernel.
bool is_picked(const Options& options, const std::string& name);
bool is_picked(const Options& options, const bench::Case& candidate);
void require_known_kernels(const Options& options, const std::vector<bench::Case>& cases,
                           const std::vector<std::string>& other_names = {});

}  // namespace titanite
