// What a ladder's file provides: its rungs, in order. Each is a whole kernel, and adds one idea to the one before.
#pragma once

#include <vector>

#include "kernels/attention.h"
#include "kernels/delta_rule.h"
#include "kernels/matmul.h"
#include "kernels/norm.h"

namespace titanite::bench {

template <class Op>
struct Rung {
    const char* name;
    const char* idea;
    void (*cpu)(const Op&) = nullptr;
    void (*cuda)(Gpu&, const Op&) = nullptr;
    int64_t (*gpu_scratch_bytes)(const Op&) = nullptr;  // see OpInfo

    // The last rung has no kernel of its own: Device runs the operation as it does in training.
    bool is_shipped() const { return cpu == nullptr && cuda == nullptr; }
};

template <class Op>
using Rungs = std::vector<Rung<Op>>;

Rungs<NormForward> rmsnorm_cpu_rungs();
Rungs<NormForward> rmsnorm_cuda_rungs();
Rungs<AttentionForward> attention_cpu_rungs();
Rungs<AttentionForward> attention_cuda_rungs();
Rungs<DeltaRuleForward> delta_rule_cpu_rungs();
Rungs<DeltaRuleForward> delta_rule_cuda_rungs();
Rungs<GroupedMatmul> experts_sm90_rungs();  // none unless the GPU is a Hopper, and the build is for it
Rungs<GroupedMatmul> experts_tilings();     // no ladder, but the candidates among which GroupedMatmul::cuda() chooses

// The most that attention's rungs are given.
constexpr int widest_head = 128;
constexpr int longest_sequence = 2048;

}  // namespace titanite::bench
