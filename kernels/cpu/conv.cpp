// A thread takes a band of channels through all the tokens, so it alone adds to their dweight, and the few rows that a
// filter spans stay in its first cache. The exponential costs about as much as the memory traffic.
#include "kernels/conv.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/vector.h"

namespace titanite {
namespace {

constexpr int64_t band = 256;
constexpr int64_t rows_ahead = 6;  // a band's rows lie too far apart for the processor to foresee

// A row of the band for each tap.
struct alignas(64) TapRows {
    float* operator[](int64_t row) { return values[row % ConvForward::most_taps]; }  // so it can serve as a ring

    float values[ConvForward::most_taps][band] = {};
};

template <class T>
struct Band {
    Band(const Tensor& input, const Tensor& weight, int64_t index)
        : x(input), taps(weight.columns()), first(index * band), width(std::min(band, x.columns() - first)) {
        for (int64_t i = 0; i < width; i++) {
            for (int64_t j = 0; j < taps; j++) weights[j][i] = widen(weight.row<T>(first + i)[j]);
        }
    }

    T* at(const Tensor& tensor, int64_t t) const { return tensor.row<T>(t) + first; }

    // Calls visit(tap, its row of x) for those that lie in the sequence.
    template <class Visit>
    void for_each_tap(int64_t t, int64_t start, const Visit& visit) const {
        for (int64_t j = std::max<int64_t>(taps - 1 - (t - start), 0); j < taps; j++)
            visit(j, at(x, t - (taps - 1) + j));
    }

    void filter(float* before, int64_t t, int64_t start) {
        std::fill_n(before, band, 0.0F);
        for_each_tap(t, start, [&](int64_t j, const T* row) { add_products(before, weights[j], row); });
    }

    template <class In>
    void add_products(float* sums, const float* a, const In* b) const {
#pragma omp simd
        for (int64_t i = 0; i < width; i++) sums[i] += a[i] * widen(b[i]);
    }

    const Tensor& x;
    const int64_t taps;
    const int64_t first;
    const int64_t width;
    TapRows weights;
};

// Calls body(its first row, its end).
template <class Body>
void for_each_sequence(const Tensor& offsets, const Body& body) {
    const int32_t* starts = offsets.data<int32_t>();
    for (int64_t i = 0; i + 1 < offsets.size(); i++) body(starts[i], starts[i + 1]);
}

}  // namespace

void ConvForward::cpu() const {
    with_float_type(x.dtype(), [&]<class T>(T) {
        cpu::parallel_for(divide_up(x.columns(), band), [&](int64_t index) {
            Band<T> mine(x, weight, index);
            const int64_t width = mine.width;
            for_each_sequence(offsets, [&](int64_t start, int64_t end) {
                for (int64_t t = start; t < end; t++) {
                    for (const Tensor* tensor : {&x, &out}) cpu::prefetch(mine.at(*tensor, t + rows_ahead), width);
                    alignas(64) float before[band];
                    mine.filter(before, t, start);
                    T* y = mine.at(out, t);
#pragma omp simd
                    for (int64_t i = 0; i < width; i++) y[i] = narrow<T>(before[i] * cpu::sigmoid(before[i]));
                }
            });
        });
    });
}

// Going from the last token to the first, the rows of dbefore that dx needs are those just made.
void ConvBackward::cpu() const {
    with_float_type(x.dtype(), [&]<class T>(T) {
        cpu::parallel_for(divide_up(x.columns(), band), [&](int64_t index) {
            Band<T> mine(x, weight, index);
            const int64_t width = mine.width, taps = mine.taps;
            TapRows dbefore, sums;
            for_each_sequence(offsets, [&](int64_t start, int64_t end) {
                for (int64_t t = end - 1; t >= start; t--) {
                    for (const Tensor* tensor : {&x, &dy, &dx})
                        cpu::prefetch(mine.at(*tensor, std::max<int64_t>(t - taps - rows_ahead, 0)), width);
                    float* slope = dbefore[t];
                    mine.filter(slope, t, start);
                    const T* dout = mine.at(dy, t);
#pragma omp simd
                    for (int64_t i = 0; i < width; i++) {
                        const float s = cpu::sigmoid(slope[i]);
                        slope[i] = widen(dout[i]) * s * (1 + slope[i] * (1 - s));
                    }
                    mine.for_each_tap(t, start,
                                      [&](int64_t j, const T* row) { mine.add_products(sums[j], slope, row); });

                    alignas(64) float din[band] = {};
                    for (int64_t later = 0; later < std::min(taps, end - t); later++)
                        mine.add_products(din, mine.weights[taps - 1 - later], dbefore[t + later]);
                    cpu::convert(mine.at(dx, t), din, width);
                }
            });
            for (int64_t i = 0; i < width; i++) {
                for (int64_t j = 0; j < taps; j++) dweight.data<float>()[(mine.first + i) * taps + j] += sums[j][i];
            }
        });
    });
}

}  // namespace titanite
