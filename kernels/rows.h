// Moving rows by index: embeddings, image tokens, DeepStack, supervised rows and the experts' inputs.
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
        return {"gather_rows", reads(table, rows), writes(out), 0};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// table[rows[i]] += x[i], where no row is named twice. This and GatherRows are each other's backward.
struct AddToRows {
    Tensor table;  // (R, C)
    Tensor x;      // (N, C)
    Tensor rows;   // (N) int32

    OpInfo describe() const {
        EXPECT(x.has_shape(rows.size(), table.columns()) && x.dtype() == table.dtype());
        return {"add_to_rows", reads(table, x, rows), writes(table), x.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// dtable[ids[t]] += dy[t], in order of t, since ids repeat. Negative ids and the padding id are left out.
struct EmbeddingBackward {
    Tensor dtable;  // (V, C) fp32
    Tensor dy;      // (T, C)
    Tensor ids;     // (T) int32
    int32_t padding_id;

    OpInfo describe() const {
        EXPECT(dy.has_shape(ids.size(), dtable.columns()));
        return {"embedding_backward", reads(dtable, dy, ids), writes(dtable), dy.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
