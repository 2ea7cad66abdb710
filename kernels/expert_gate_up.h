// The first half of the experts' MLPs as one operation: Dispatch, GroupedMatmul and ExpertSwiglu, with their bits.
//
// On Hopper it is one kernel, which gathers the tokens as it loads them and applies SwiGLU to its sums. That saves
// writing the sorted tokens and reading gate_up, and writing that too if it is not wanted. Elsewhere it is those three.
#pragma once

#include "kernels/dispatch.h"
#include "kernels/matmul.h"

namespace titanite {

struct ExpertGateUp {
    Tensor hidden;    // optional (R, I)
    Tensor gate_up;   // optional (R, 2 I)
    Tensor x;         // (T, H)
    Tensor matrices;  // (E 2 I, H)
    Tensor offsets;   // (E + 1) int32
    Tensor weights;   // (T, k) fp32
    Slots slots;

    int64_t experts() const { return offsets.size() - 1; }
    int64_t inner() const { return matrices.rows() / experts() / 2; }
    int64_t rows() const { return (hidden ? hidden : gate_up).rows(); }

    // Whether Hopper's kernel takes this type and these widths. Launches are counted as on that GPU.
    bool can_fuse() const { return x.dtype() == DType::bf16 && x.columns() % 8 == 0 && inner() % 8 == 0; }

    // What the three operations need between them.
    int64_t row_bytes_between() const { return (x.columns() + (gate_up ? 0 : 2 * inner())) * size_of(x.dtype()); }

    // empty(rows, columns) gives a tensor, and run(op) runs an operation.
    void run_unfused(const auto& empty, const auto& run) const {
        const Tensor sorted = empty(rows(), x.columns());
        const Tensor both = gate_up ? gate_up : empty(rows(), 2 * inner());
        run(Dispatch{sorted, x, slots});
        run(GroupedMatmul{both, sorted, matrices, MatmulForm::a_bt, offsets});
        if (hidden) run(ExpertSwiglu{hidden, both, weights, slots});
    }

    OpInfo describe() const {
        EXPECT((!hidden || hidden.has_shape(rows(), inner())) && (!gate_up || gate_up.has_shape(rows(), 2 * inner())));
        EXPECT(x.has_shape(slots.of.rows(), matrices.columns()) && weights.has_shape(x.rows(), slots.of.columns()));
        return OpInfo{"expert_gate_up",
                      reads(x, matrices, offsets, weights, slots.of),
                      writes(hidden, gate_up),
                      4 * (rows() - slots.spare_rows) * inner() * x.columns(),
                      true,
                      rows() * row_bytes_between() + 4 * Arena::alignment}
            .in_launches(hidden && !can_fuse() ? 3 : 2)
            .leaving(slots.spare_bytes(hidden) + slots.spare_bytes(gate_up));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
