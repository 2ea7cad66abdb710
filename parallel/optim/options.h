// Which optimizer a run uses, and its numbers.
#pragma once

#include <array>

namespace titanite {

enum class OptimizerKind { adamw, muon, adagrad };

inline const char* name_of(OptimizerKind kind) {
    return std::array{"adamw", "muon", "adagrad"}[static_cast<int>(kind)];
}

struct OptimizerOptions {
    OptimizerKind kind = OptimizerKind::adamw;
    double beta1 = 0.9;  // AdamW's, as are the next two. It also updates what Muon does not take
    double beta2 = 0.999;
    double eps = 1e-8;
    double muon_momentum = 0.95;
    double adagrad_eps = 1e-8;
    double weight_decay = 0;  // of matrices; norms and biases have none
    double clip = 0;          // 0: no clipping
};

}  // namespace titanite
