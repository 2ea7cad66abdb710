// A ladder is one operation written several times, from the naive kernel up to the product's. The folder ladders/ has
// the kernels, and this makes cases of them, to be checked and timed like any other. See docs/kernels.md.
#pragma once

#include "kernels/bench/cases.h"
#include "kernels/bench/ladders/rungs.h"

namespace titanite::bench {

// A rung with its cases. The reference of each is the product's CPU kernel in fp32.
struct RungCases {
    std::string name;
    std::string idea;
    std::vector<Case> checked;  // awkward sizes, and a few rows of the timed one
    Case timed;
};

struct Ladder {
    std::string name;
    std::vector<RungCases> rungs;
    bool bf16_only = false;
};

Ladder rmsnorm_ladder(const Rungs<NormForward>& rungs, int64_t tokens, int64_t width);
// It ends in one rung for each of `shipped_ones`.
Ladder attention_ladder(const Rungs<AttentionForward>& rungs, int64_t tokens, Heads heads,
                        const Implementations& shipped_ones);
Ladder delta_rule_ladder(const Rungs<DeltaRuleForward>& rungs, int64_t tokens, DeltaHeads heads);

// A layer's first matmul, with `rows` rows for each expert on average.
struct ExpertsSizes {
    int64_t experts;
    int64_t rows;
    int64_t inputs;
    int64_t outputs;
};

// `result` is "y", "dx" or "dw". It runs only in bf16.
Ladder experts_ladder(const std::string& name, const Rungs<GroupedMatmul>& rungs, ExpertsSizes sizes,
                      const std::string& result);

}  // namespace titanite::bench
