// A thread takes whole tokens. Beside the experts' matmuls, these take no time.
#include "kernels/router.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/softmax.h"
#include "kernels/cpu/threads.h"

namespace titanite {

void RouterForward::cpu() const {
    const int64_t count = logits.columns();
    const int64_t k = experts.columns();
    cpu::parallel_rows(logits.rows(), 4 * k * count, [&](int64_t t) {
        thread_local cpu::Scratch scratch;
        float* p = scratch.get(count);
        cpu::softmax(p, logits.row<float>(t), count);
        float* weight = weights.row<float>(t);
        float total = 0;
        for (int64_t j = 0; j < k; j++) {
            float* best = std::max_element(p, p + count);
            experts.row<int32_t>(t)[j] = static_cast<int32_t>(best - p);
            weight[j] = std::exchange(*best, -1.0F);
            total += weight[j];
        }
        for (int64_t j = 0; j < k && normalize; j++) weight[j] /= total;
    });
}

void RouterBackward::cpu() const {
    const int64_t count = dlogits.columns();
    const int64_t k = dweights.columns();
    with_float_type(dlogits.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(dlogits.rows(), 4 * count, [&](int64_t t) {
            thread_local cpu::Scratch scratch;
            float* row = scratch.get(count);
            const float* weight = forward.weights.row<float>(t);
            const float* dweight = dweights.row<float>(t);
            const float expected = cpu::dot(weight, dweight, k);
            if (forward.normalize) {
                std::fill_n(row, count, 0.0F);
            } else {
                cpu::softmax(row, forward.logits.row<float>(t), count);
                for (int64_t e = 0; e < count; e++) row[e] *= -expected;
            }
            for (int64_t j = 0; j < k; j++)
                row[forward.experts.row<int32_t>(t)[j]] = weight[j] * (dweight[j] - expected);
            cpu::convert(dlogits.row<T>(t), row, count);
        });
    });
}

}  // namespace titanite
