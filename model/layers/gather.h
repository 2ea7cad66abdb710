// Picks rows by index: for the embedding, image features and the head. In PyTorch this is
// table[rows]. Its backward adds each row's gradient where the row came from: see kernels/rows.h.
#pragma once

#include "kernels/rows.h"
#include "parallel/block.h"

namespace titanite {

inline Tensor gather_rows(const Pass& pass, const Tensor& table, const Tensor& rows) {
    Tensor picked = pass.empty(rows.size(), table.columns());
    pass.run(GatherRows{picked, table, rows});
    return picked;
}

}  // namespace titanite
