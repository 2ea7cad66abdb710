// A thread takes whole tokens. Beside the experts' products, only the two combines take any time.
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

void SortByExpert::cpu() const {
    const int32_t* expert = experts.data<int32_t>();
    // next[e] is expert e's next free slot. When all are taken it has become the start of expert e + 1.
    int32_t* next = offsets.data<int32_t>() + 1;
    std::fill_n(offsets.data<int32_t>(), offsets.size(), 0);
    for (int64_t choice = 0; choice < experts.size(); choice++) next[expert[choice]]++;
    for (int32_t e = 0, start = 0; e < offsets.size() - 1; e++) start += std::exchange(next[e], start);
    for (int64_t choice = 0; choice < experts.size(); choice++) {
        const int32_t slot = next[expert[choice]]++;
        slots.data<int32_t>()[choice] = slot;
        tokens.data<int32_t>()[slot] = static_cast<int32_t>(choice / experts.columns());
    }
}

void CombineForward::cpu() const {
    const int64_t width = out.columns();
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(out.rows(), slots.columns() * width, [&](int64_t t) {
            thread_local cpu::Scratch scratch;
            float* sum = scratch.get(width);
            std::fill_n(sum, width, 0.0F);
            for (int64_t j = 0; j < slots.columns(); j++) {
                cpu::add_scaled(sum, sorted.row<T>(slots.row<int32_t>(t)[j]), weights ? weights.row<float>(t)[j] : 1,
                                width);
            }
            if (base) cpu::add_scaled(sum, base.row<T>(t), 1, width);
            cpu::convert(out.row<T>(t), sum, width);
        });
    });
}

void CombineBackward::cpu() const {
    const int64_t width = dy.columns();
    with_float_type(dy.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(dy.rows(), slots.columns() * width, [&](int64_t t) {
            const T* dout = dy.row<T>(t);
            for (int64_t j = 0; j < slots.columns(); j++) {
                const int32_t slot = slots.row<int32_t>(t)[j];
                const float weight = weights.row<float>(t)[j];
                dweights.row<float>(t)[j] = cpu::dot(dout, sorted.row<T>(slot), width);
                T* drow = dsorted.row<T>(slot);
#pragma omp simd
                for (int64_t i = 0; i < width; i++) drow[i] = narrow<T>(weight * widen(dout[i]));
            }
        });
    });
}

}  // namespace titanite
