// Training on a CPU runs the three operations itself. This is the reference for the GPU's kernel.
#include "kernels/expert_gate_up.h"

#include "kernels/cpu/workspace.h"

namespace titanite {

void ExpertGateUp::cpu() const {
    cpu::Workspace workspace(rows() * row_bytes_between());
    run_unfused([&](int64_t height, int64_t width) { return workspace.empty(x.dtype(), height, width); },
                [](const auto& op) { op.cpu(); });
}

}  // namespace titanite
