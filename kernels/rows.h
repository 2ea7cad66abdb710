// Moving rows by index: embeddings, image tokens, DeepStack and supervised rows.
#pragma once

#include "kernels/op.h"

namespace titanite {

// out[i] = table[rows[i]], or zeros where rows[i] is negative
struct GatherRows {
    Tensor out;    // (N, C)
    Tensor table;  // (R, C)
    Tensor rows;   // (N) int32

    OpInfo describe() const {
        EXPECT(out.has_shape(rows.size(), table.columns()) && out.dtype() == table.dtype());
        return OpInfo{"gather_rows", reads(table, rows), writes(out), 0}.leaving(bytes_beyond(table, rows.size()));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// table[rows[i]] += x[i], where no row is named twice.
// With S the matrix that has a 1 at each (i, rows[i]), GatherRows is S table and this adds Sᵀ x. The backward of a
// matmul with S is a matmul with Sᵀ, so the two are each other's backward.
struct AddToRows {
    Tensor table;  // (R, C)
    Tensor x;      // (N, C)
    Tensor rows;   // (N) int32

    OpInfo describe() const {
        EXPECT(x.has_shape(rows.size(), table.columns()) && x.dtype() == table.dtype());
        return OpInfo{"add_to_rows", reads(table, x, rows), writes(table), x.size()}.leaving(
            2 * bytes_beyond(table, rows.size()));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// The forward is GatherRows, y[t] = table[ids[t]]. A row of the table reaches the loss through every token that has its
// id, with slope 1, so its gradient is the sum of theirs:
//     dtable[ids[t]] += dy[t]
// Ids repeat, so the sum runs in order of t. Negative ids and the padding id are left out.
struct EmbeddingBackward {
    Tensor dtable;  // (V, C) fp32
    Tensor dy;      // (T, C)
    Tensor ids;     // (T) int32
    int32_t padding_id;

    OpInfo describe() const {
        EXPECT(dy.has_shape(ids.size(), dtable.columns()));
        return OpInfo{"embedding_backward", reads(dtable, dy, ids), writes(dtable), dy.size()}.in_launches(3).leaving(
            2 * bytes_beyond(dtable, ids.size()));
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
