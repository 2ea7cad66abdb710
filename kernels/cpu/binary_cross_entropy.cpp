// There is one number for each sample, so this takes no time to speak of.
#include "kernels/binary_cross_entropy.h"

#include <cmath>

#include "kernels/cpu/threads.h"

namespace titanite {

void BinaryCrossEntropy::cpu() const {
    with_float_type(bias.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(x.size(), 16, [&](int64_t t) {
            const float z = x.data<float>()[t] + widen(*bias.data<T>());
            const float label = labels.data<float>()[t];
            scores.row<float>(t)[0] = std::max(z, 0.0F) - label * z + std::log1p(std::exp(-std::abs(z)));
            scores.row<float>(t)[1] = z;
            if (dx) dx.data<T>()[t] = narrow<T>(scale * (1 / (1 + std::exp(-z)) - label));
        });
    });
}

}  // namespace titanite
