// A thread takes whole patches, or in the backward pass a band of columns. Memory bandwidth is the limit.
#include "kernels/patches.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"

namespace titanite {
namespace {

struct Tap {
    int64_t index;
    float weight;
};

// Patch i of n lies at i (side - 1) / (n - 1) in the table, between two of its lines.
std::array<Tap, 2> neighbours(int64_t i, int64_t n, int64_t side) {
    const int64_t numerator = i * (side - 1);
    const int64_t denominator = std::max<int64_t>(n - 1, 1);
    const int64_t below = numerator / denominator;
    const float fraction = static_cast<float>(numerator % denominator) / static_cast<float>(denominator);
    return {Tap{below, 1 - fraction}, Tap{std::min(below + 1, side - 1), fraction}};
}

template <class Body>
void for_each_tap(const int32_t* place, int64_t side, const Body& body) {
    for (const Tap& y : neighbours(place[0], place[2], side)) {
        for (const Tap& x : neighbours(place[1], place[3], side)) body(y.index * side + x.index, y.weight * x.weight);
    }
}

}  // namespace

void NormalizePixels::cpu() const {
    const int64_t count = out.columns() / 3;
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(out.rows(), out.columns(), [&](int64_t p) {
            for (int channel = 0; channel < 3; channel++) {
                const uint8_t* bytes = pixels.row<uint8_t>(p) + channel * count;
                T* y = out.row<T>(p) + channel * count;
                const float a = scale[channel];
                const float b = shift[channel];
#pragma omp simd
                for (int64_t i = 0; i < count; i++) y[i] = narrow<T>(a * bytes[i] + b);
            }
        });
    });
}

void AddPositions::cpu() const {
    const int64_t width = x.columns();
    with_float_type(x.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(x.rows(), 4 * width, [&](int64_t p) {
            thread_local cpu::Scratch scratch;
            float* sum = scratch.get(width);
            cpu::convert(sum, x.row<T>(p), width);
            for_each_tap(places.row<int32_t>(p), side,
                         [&](int64_t row, float weight) { cpu::add_scaled(sum, table.row<T>(row), weight, width); });
            cpu::convert(x.row<T>(p), sum, width);
        });
    });
}

void PositionsBackward::cpu() const {
    with_float_type(dy.dtype(), [&]<class T>(T) {
        cpu::parallel_columns(dy.rows(), dy.columns(), [&](int64_t first, int64_t end) {
            for (int64_t p = 0; p < dy.rows(); p++) {
                for_each_tap(places.row<int32_t>(p), side, [&](int64_t row, float weight) {
                    cpu::add_scaled(dtable.row<float>(row) + first, dy.row<T>(p) + first, weight, end - first);
                });
            }
        });
    });
}

}  // namespace titanite
