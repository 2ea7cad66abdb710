// A thread takes whole rows, which stay in cache between the three passes. The exponentials are the limit.
#include "kernels/cross_entropy.h"

#include <limits>

#include "kernels/cpu/math.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/threads.h"

namespace titanite {
namespace {

template <class T>
float largest_of(const T* x, int64_t count) {
    float top = std::numeric_limits<float>::lowest();
#pragma omp simd reduction(max : top)
    for (int64_t i = 0; i < count; i++) top = widen(x[i]) > top ? widen(x[i]) : top;
    return top;
}

// Or `count` if there is none. It does not stop there, since a loop that may stop is not vectorised.
template <class T>
int first_equal(const T* x, int count, float value) {
    int first = count;
#pragma omp simd reduction(min : first)
    for (int i = 0; i < count; i++) first = std::min(first, widen(x[i]) == value ? i : count);
    return first;
}

// Writes exp(x - top) and returns its sum: of short fp32 sums, so that a large vocabulary costs no precision.
template <class T>
double exponentiate(float* exps, const T* x, int64_t count, float top) {
    double total = 0;
    for (int64_t first = 0; first < count; first += 1024) {
        const int64_t end = std::min(count, first + 1024);
        cpu::prefetch(x + count + first, end - first);  // the next row, which would otherwise wait for memory
#pragma omp simd
        for (int64_t i = first; i < end; i++) exps[i] = cpu::fast_exp(widen(x[i]) - top);
        total += cpu::sum(end - first, [=](int64_t i) { return exps[first + i]; });
    }
    return total;
}

// The target may lie outside x.
template <class T>
void write_gradient(T* x, const float* exps, int64_t count, double total, int64_t target, float gradient_scale) {
    const auto scale = static_cast<float>(gradient_scale / total);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) x[i] = narrow<T>(scale * exps[i]);
    if (target >= 0 && target < count)
        x[target] = narrow<T>(static_cast<float>(gradient_scale * (exps[target] / total - 1)));
}

float weight_at(const Tensor& weights, int64_t row) { return weights ? weights.data<float>()[row] : 1; }

thread_local cpu::Scratch scratch;  // for a row's exponentials

}  // namespace

void CrossEntropy::cpu() const {
    const int64_t ids = logits.columns();
    with_float_type(logits.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(logits.rows(), 4 * ids, [&](int64_t t) {
            T* x = logits.row<T>(t);
            const int32_t target = targets.data<int32_t>()[t];
            const float before = largest_of(x, target);
            const float top = std::max(before, largest_of(x + target, ids - target));

            float* exps = scratch.get(ids);
            const double total = exponentiate(exps, x, ids, top);
            scores.row<float>(t)[0] = static_cast<float>(std::log(total) + (top - widen(x[target])));
            scores.row<float>(t)[1] = widen(x[target]) == top && before < top ? 1 : 0;
            if (gradient_scale != 0)
                write_gradient(x, exps, ids, total, target, gradient_scale * weight_at(weights, t));
        });
    });
}

void SummarizeLogits::cpu() const {
    const int64_t ids = logits.columns();
    with_float_type(logits.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(logits.rows(), 4 * ids, [&](int64_t t) {
            const T* x = logits.row<T>(t);
            const int64_t target = targets.data<int32_t>()[t] - first_id;
            const float top = largest_of(x, ids);
            float* out = summary.row<float>(t);
            out[largest] = top;
            out[sum] = static_cast<float>(exponentiate(scratch.get(ids), x, ids, top));
            out[best_id] = static_cast<float>(first_id + first_equal(x, ids, top));
            out[target_logit] = target >= 0 && target < ids ? widen(x[target]) : 0;
        });
    });
}

void SplitCrossEntropy::cpu() const {
    using Column = SummarizeLogits;
    const int64_t ids = logits.columns();
    with_float_type(logits.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(logits.rows(), 4 * ids, [&](int64_t t) {
            const float* best = summaries.row<float>(t);
            for (int64_t row = t; row < summaries.rows(); row += logits.rows()) {
                const float* part = summaries.row<float>(row);
                if (part[Column::largest] > best[Column::largest]) best = part;
            }
            const float top = best[Column::largest];
            double total = 0;
            float target_logit = 0;
            for (int64_t row = t; row < summaries.rows(); row += logits.rows()) {
                const float* part = summaries.row<float>(row);
                total += part[Column::sum] * cpu::fast_exp(part[Column::largest] - top);
                target_logit += part[Column::target_logit];
            }
            const int32_t target = targets.data<int32_t>()[t];
            scores.row<float>(t)[0] = static_cast<float>(std::log(total) + (top - target_logit));
            scores.row<float>(t)[1] = best[Column::best_id] == static_cast<float>(target) ? 1 : 0;
            if (gradient_scale == 0) return;

            float* exps = scratch.get(ids);
            exponentiate(exps, logits.row<T>(t), ids, top);
            write_gradient(logits.row<T>(t), exps, ids, total, target - first_id,
                           gradient_scale * weight_at(weights, t));
        });
    });
}

}  // namespace titanite
