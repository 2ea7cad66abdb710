// How many bytes an operation reads and writes, which for most is what limits their speed.
#pragma once

#include <algorithm>
#include <string_view>

#include "kernels/op.h"

namespace titanite {

// Each tensor counts once if it is read, and once if it is written.
inline int64_t bytes_moved(const OpInfo& info) {
    int64_t sum = 0;
    for (const TensorList* list : {&info.reads, &info.writes}) {
        for (const Tensor* tensor : *list) sum += tensor != nullptr ? tensor->bytes() : 0;
    }

    // Kernels that pick rows of a table by index leave the others alone. The numbers are places in `reads`.
    const auto untouched = [&](int table, int pickers, int64_t rows_each) {
        const Tensor& whole = *info.reads[table];
        const int64_t rows = std::max<int64_t>(whole.rows() - rows_each * info.reads[pickers]->rows(), 0);
        return rows * whole.columns() * size_of(whole.dtype());
    };
    const std::string_view name = info.name;
    if (name == "gather_rows") return sum - untouched(0, 1, 1);
    if (name == "add_to_rows" || name == "embedding_backward") return sum - 2 * untouched(0, 1, 1);
    if (name == "add_positions") return sum - untouched(1, 0, 4);
    if (name == "positions_backward") return sum - 2 * untouched(0, 1, 4);
    return sum;
}

}  // namespace titanite
