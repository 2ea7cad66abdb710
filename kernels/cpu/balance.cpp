// A thread takes whole samples to count, and whole tokens for the loss. Both are little work.
#include "kernels/balance.h"

#include "kernels/cpu/softmax.h"
#include "kernels/cpu/threads.h"

namespace titanite {

void CountChoices::cpu() const {
    const int32_t* starts = offsets.data<int32_t>();
    const int32_t* expert = experts.data<int32_t>();
    const int64_t k = experts.columns();
    cpu::parallel_for(counts.rows(), [&](int64_t s) {
        float* count = counts.row<float>(s);
        std::fill_n(count, counts.columns(), 0.0F);
        for (int64_t choice = starts[s] * k; choice < starts[s + 1] * k; choice++) count[expert[choice]]++;
    });
}

void BalanceLoss::cpu() const {
    const int32_t* ends = offsets.data<int32_t>() + 1;
    const int64_t experts = logits.columns();
    with_float_type(dlogits.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(logits.rows(), 4 * experts, [&](int64_t t) {
            const float* count = counts.row<float>(std::upper_bound(ends, ends + counts.rows(), t) - ends);
            const float choices = cpu::sum(experts, [=](int64_t e) { return count[e]; });
            const float scale = static_cast<float>(experts * per_token) / choices;  // E / n

            thread_local cpu::Scratch scratch;
            float* p = scratch.get(experts);
            cpu::softmax(p, logits.row<float>(t), experts);
            const float loss = scale * cpu::dot(count, p, experts);
            *losses.row<float>(t) = loss;
            if (!dlogits) return;
            for (int64_t e = 0; e < experts; e++) p[e] *= scale * count[e] - loss;
            cpu::add_scaled(dlogits.row<T>(t), p, gradient_scale, experts);
        });
    });
}

}  // namespace titanite
