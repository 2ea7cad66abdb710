// A thread takes whole rows, or where rows can collide a band of columns. Memory bandwidth is the limit.
#include "kernels/rows.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"

namespace titanite {

void GatherRows::cpu() const {
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(out.rows(), out.columns(), [&](int64_t i) {
            const int32_t source = rows.data<int32_t>()[i];
            if (source < 0) {
                std::fill_n(out.row<T>(i), out.columns(), T{});
            } else {
                std::copy_n(table.row<T>(source), out.columns(), out.row<T>(i));
            }
        });
    });
}

void AddToRows::cpu() const {
    with_float_type(x.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(x.rows(), x.columns(), [&](int64_t i) {
            cpu::add_scaled(table.row<T>(rows.data<int32_t>()[i]), x.row<T>(i), 1, x.columns());
        });
    });
}

void EmbeddingBackward::cpu() const {
    with_float_type(dy.dtype(), [&]<class T>(T) {
        cpu::parallel_columns(dy.rows(), dy.columns(), [&](int64_t first, int64_t end) {
            for (int64_t t = 0; t < dy.rows(); t++) {
                const int32_t id = ids.data<int32_t>()[t];
                if (id < 0 || id == padding_id) continue;
                cpu::add_scaled(dtable.row<float>(id) + first, dy.row<T>(t) + first, 1, end - first);
            }
        });
    });
}

}  // namespace titanite
