// The cases of a model's shapes, which `microbench` times and `train` checks.
#pragma once

#include "kernels/bench/cases.h"
#include "model/config/config.h"

namespace titanite {

// How much of a model's work to take. The limits cut it further, for a reference to be quick.
struct KernelWorkload {
    int64_t tokens;              // and as many patches
    int64_t longest;             // of a sample; an image has up to half as many patches
    int64_t most_labels = 4096;  // as many as the head takes at once
    int64_t most_inputs = INT64_MAX;
    int64_t most_outputs = INT64_MAX;  // and rows of the embedding
    int64_t most_experts = INT64_MAX;
    bool uneven_too = false;      // adds attention over one long sample among many short ones
    bool far_scores_too = false;  // adds attention whose scores are so low that cuDNN has made NaNs of them on Hopper
    bool fp8_too = false;         // adds what --fp8 runs
    bool muon_too = false;        // adds Muon's iteration
};

// The operations of a training step. Whatever the sizes, they are the same ones in the same order.
std::vector<bench::Case> cases_of_model(const ModelConfig& config, const KernelWorkload& workload,
                                        const bench::Implementations& attention);

// Of a preset or a folder.
ModelConfig shapes_of(const std::string& model);

}  // namespace titanite
