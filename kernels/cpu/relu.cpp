// A thread takes whole rows. Memory bandwidth is the limit.
#include "kernels/relu.h"

#include "kernels/cpu/threads.h"

namespace titanite {
namespace {

// out = x where `keeps` holds of `test`, and 0 elsewhere
template <class Keeps>
void mask_rows(const Tensor& out, const Tensor& x, const Tensor& test, const Keeps& keeps) {
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(out.rows(), out.columns(), [&](int64_t t) {
            T* to = out.row<T>(t);
            const T *from = x.row<T>(t), *tested = test.row<T>(t);
#pragma omp simd
            for (int64_t i = 0; i < out.columns(); i++) {
                const T value = from[i];
                to[i] = keeps(widen(tested[i])) ? value : T{};
            }
        });
    });
}

}  // namespace

void ReluForward::cpu() const {
    mask_rows(y, x, x, [](float value) { return !(value <= 0); });
}

void ReluBackward::cpu() const {
    mask_rows(dx, dy, y, [](float value) { return value > 0; });
}

}  // namespace titanite
