// A thread takes whole samples. A sample's dot products are one small matmul, and so is their backward.
#include "kernels/interaction.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/tile_matmul.h"

namespace titanite {
namespace {

// One sample's vectors are the rows of `x`. The other two matrices have room for a row or a column for each.
struct Stacked {
    Stacked(int64_t vectors, int64_t columns)
        : count(vectors),
          width(columns),
          padded_count(round_up(count, cpu::vector_lanes)),
          padded_width(round_up(width, cpu::vector_lanes)) {
        thread_local cpu::Scratch scratch;
        const int64_t size = padded_count * padded_width;
        float* memory = scratch.get(2 * size + count * padded_count);
        std::fill_n(memory, 2 * size + count * padded_count, 0.0F);
        x = {memory, padded_width};
        spare = memory + size;
        pairs = {memory + 2 * size, padded_count};
    }

    template <class T>
    void read(const T* dense, const T* pooled) const {
        cpu::convert(x[0], dense, width);
        for (int64_t i = 1; i < count; i++) cpu::convert(x[i], pooled + (i - 1) * width, width);
    }

    int64_t count, width, padded_count, padded_width;
    cpu::Rows x{};
    float* spare = nullptr;
    cpu::Rows pairs{};
};

}  // namespace

void DotInteraction::cpu() const {
    const int64_t count = vectors();
    const int64_t width = dense.columns();
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_ranges(out.rows(), count * width, [&](int64_t first, int64_t end) {
            const Stacked sample(count, width);
            const cpu::Rows transpose{sample.spare, sample.padded_count};
            for (int64_t t = first; t < end; t++) {
                sample.read(dense.row<T>(t), pooled.row<T>(t));
                for (int64_t i = 0; i < count; i++) {
                    for (int64_t column = 0; column < width; column++) transpose[column][i] = sample.x[i][column];
                }
                cpu::tile_matmul(sample.pairs, cpu::plain(sample.x), transpose, count, sample.padded_count, width,
                                 false);
                T* products = std::copy_n(dense.row<T>(t), width, out.row<T>(t));
                for (int64_t i = 0; i + 1 < count; i++)
                    cpu::convert(products + pair_number(i, i + 1, count), sample.pairs[i] + i + 1, count - i - 1);
            }
        });
    });
}

// dx = G x, where G is symmetric, with each pair's dy on both sides of a diagonal of zeros.
void DotInteractionBackward::cpu() const {
    const int64_t count = DotInteraction{dy, dense, pooled}.vectors();
    const int64_t width = dense.columns();
    with_float_type(dy.dtype(), [&]<class T>(T) {
        cpu::parallel_ranges(dy.rows(), count * width, [&](int64_t first, int64_t end) {
            const Stacked sample(count, width);
            const cpu::Rows dx{sample.spare, sample.padded_width};
            for (int64_t t = first; t < end; t++) {
                sample.read(dense.row<T>(t), pooled.row<T>(t));
                const T* dproduct = dy.row<T>(t) + width;
                for (int64_t i = 0; i < count; i++) {
                    for (int64_t j = i + 1; j < count; j++)
                        sample.pairs[i][j] = sample.pairs[j][i] = widen(*dproduct++);
                }
                cpu::tile_matmul(dx, cpu::plain(sample.pairs), sample.x, count, sample.padded_width, count, false);
                cpu::add_scaled(dx[0], dy.row<T>(t), 1, width);
                cpu::convert(ddense.row<T>(t), dx[0], width);
                for (int64_t i = 1; i < count; i++) cpu::convert(dpooled.row<T>(t) + (i - 1) * width, dx[i], width);
            }
        });
    });
}

void CrossForward::cpu() const {
    with_float_type(y.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(y.rows(), y.columns(), [&](int64_t t) {
            T* out = y.row<T>(t);
            const T *start = x0.row<T>(t), *factor = u.row<T>(t), *before = x.row<T>(t);
#pragma omp simd
            for (int64_t i = 0; i < y.columns(); i++)
                out[i] = narrow<T>(widen(start[i]) * widen(factor[i]) + widen(before[i]));
        });
    });
}

void CrossBackward::cpu() const {
    with_float_type(dy.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(dy.rows(), dy.columns(), [&](int64_t t) {
            T *dfactor = du.row<T>(t), *dstart = dx0.row<T>(t);
            const T *dout = dy.row<T>(t), *start = x0.row<T>(t), *factor = u.row<T>(t);
#pragma omp simd
            for (int64_t i = 0; i < dy.columns(); i++) {
                dfactor[i] = narrow<T>(widen(dout[i]) * widen(start[i]));
                dstart[i] = narrow<T>(widen(dstart[i]) + widen(dout[i]) * widen(factor[i]));
            }
        });
    });
}

}  // namespace titanite
