// A block owns a row of logits, which it reads twice and writes once. Memory bandwidth is the limit.
//
// A row can have 300 KB, and those of all the blocks do not fit in the L2 cache. So that the second reading need not go
// to memory again, as much of the row as fits waits in shared memory.
#include <cfloat>

#include "kernels/cross_entropy.h"
#include "kernels/cuda/reduce.cuh"

namespace titanite {
namespace {

using namespace cuda;

constexpr int most_threads = 1024;

struct Summary {
    float top = -FLT_MAX;
    float total = 0;  // of exp(logit - top)
    int best = 0;     // the first id whose logit is top
};

// A row to read from. Its first `kept` ids have a copy in shared memory.
template <class T>
struct Logits {
    __device__ const T* at(int id) const { return (id < kept ? copy : row) + id; }

    const T* row;
    int ids;
    const T* copy = nullptr;
    int kept = 0;
};

// Each thread copies the vecs that summarize() will give it, so none waits for another.
template <int n, class T>
__device__ Logits<T> keep_start(const T* row, int ids, int kept) {
    T* copy = reinterpret_cast<T*>(static_cast<char*>(dynamic_shared()) + reduce_bytes);
    for (int id = static_cast<int>(threadIdx.x) * n; id < kept; id += static_cast<int>(blockDim.x) * n) {
        copy_async(copy + id, row + id, 16);
        if (kept + id < ids) prefetch(row + kept + id);
    }
    commit_copies();
    wait_copies<0>();
    return {row, ids, copy, kept};
}

// In one pass: the sum is scaled down whenever the largest logit grows. The whole block must call this.
template <int n, class T>
__device__ Summary summarize(const Logits<T>& x) {
    const int stride = static_cast<int>(blockDim.x) * n;
    Summary mine;
#pragma unroll 2
    for (int id = static_cast<int>(threadIdx.x) * n; id < x.ids; id += stride) {
        const Vec<n> vec = load<n>(x.at(id));
        const float before = mine.top;
        for (int i = 0; i < n; i++) {
            if (vec[i] > mine.top) mine.best = id + i;
            mine.top = fmaxf(mine.top, vec[i]);
        }
        mine.total *= fast_exp(before - mine.top);
        for (int i = 0; i < n; i++) mine.total += fast_exp(vec[i] - mine.top);
    }
    const float top = block_reduce<Max>(mine.top);
    const float total = block_reduce(mine.total * fast_exp(mine.top - top));
    const float best = -block_reduce<Max>(-static_cast<float>(mine.top == top ? mine.best : x.ids));
    return {top, total, static_cast<int>(best)};
}

__device__ void write_scores(float* scores, const Summary& row, int target, float target_logit) {
    scores[0] = logf(row.total) + (row.top - target_logit);
    scores[1] = row.best == target ? 1 : 0;
}

__device__ float my_weight(const float* weights) { return weights != nullptr ? weights[blockIdx.x] : 1; }

// Backwards, since the end of the row is the likeliest to be in the cache still. The target may lie outside x.
template <int n, class T>
__device__ void write_gradient(T* out, const Logits<T>& x, const Summary& row, int target, float gradient_scale) {
    const int stride = static_cast<int>(blockDim.x) * n;
    const float inverse = 1 / row.total;
    for (int id = x.ids - static_cast<int>(threadIdx.x + 1) * n; id >= 0; id -= stride) {
        Vec<n> vec = load<n>(x.at(id));
        for (int i = 0; i < n; i++)
            vec[i] = gradient_scale * (fast_exp(vec[i] - row.top) * inverse - (id + i == target ? 1.0F : 0.0F));
        store(out + id, vec);
    }
}

template <class T, int n>
__global__ void __launch_bounds__(most_threads)
    cross_entropy_kernel(Matrix<float> scores, Matrix<T> logits, const int32_t* targets, float gradient_scale,
                         const float* weights, int kept) {
    const Logits<T> x = keep_start<n>(logits[blockIdx.x], static_cast<int>(logits.columns), kept);
    const int target = targets[blockIdx.x];
    const float target_logit = load<1>(x.row + target)[0];
    const Summary row = summarize<n>(x);
    if (threadIdx.x == 0) write_scores(scores[blockIdx.x], row, target, target_logit);
    if (gradient_scale != 0) write_gradient<n>(logits[blockIdx.x], x, row, target, gradient_scale * my_weight(weights));
}

using Column = SummarizeLogits;

template <class T, int n>
__global__ void __launch_bounds__(most_threads)
    summarize_logits_kernel(Matrix<float> summary, Matrix<const T> logits, const int32_t* targets, int first_id) {
    const T* x = logits[blockIdx.x];
    const int ids = static_cast<int>(logits.columns);
    const Summary part = summarize<n>(Logits<T>{x, ids});
    if (threadIdx.x != 0) return;
    const int target = targets[blockIdx.x] - first_id;
    float* out = summary[blockIdx.x];
    out[Column::largest] = part.top;
    out[Column::sum] = part.total;
    out[Column::best_id] = static_cast<float>(first_id + part.best);
    out[Column::target_logit] = target >= 0 && target < ids ? load<1>(x + target)[0] : 0;
}

// There are few parts, so each thread joins their summaries for itself.
template <class T, int n>
__global__ void __launch_bounds__(most_threads)
    split_cross_entropy_kernel(Matrix<float> scores, Matrix<T> logits, Matrix<const float> summaries,
                               const int32_t* targets, int first_id, float gradient_scale, const float* weights) {
    Summary row;
    float target_logit = 0;
    for (int64_t i = blockIdx.x; i < summaries.rows; i += logits.rows) {
        const float* part = summaries[i];
        const float top = fmaxf(row.top, part[Column::largest]);
        if (top > row.top) row.best = static_cast<int>(part[Column::best_id]);
        row.total = row.total * fast_exp(row.top - top) + part[Column::sum] * fast_exp(part[Column::largest] - top);
        row.top = top;
        target_logit += part[Column::target_logit];
    }
    const int target = targets[blockIdx.x];
    if (threadIdx.x == 0) write_scores(scores[blockIdx.x], row, target, target_logit);
    if (gradient_scale == 0) return;
    const Logits<T> x{logits[blockIdx.x], static_cast<int>(logits.columns)};
    write_gradient<n>(logits[blockIdx.x], x, row, target - first_id, gradient_scale * my_weight(weights));
}

Shape one_block_each(const Tensor& logits, int n) {
    return {logits.rows(), threads_for(logits.columns() / n / 8, most_threads), reduce_bytes};
}

}  // namespace

void CrossEntropy::cuda(Gpu& gpu) const {
    with_vecs(logits.columns(), reads(logits), [&]<class T, int n>(Vecs<T, n>) {
        Shape shape = one_block_each(logits, n);
        const int64_t room = (gpu.facts().shared_bytes - reduce_bytes) / 16 * n;
        const int64_t kept = n * sizeof(T) == 16 && gradient_scale != 0 ? std::min(logits.columns(), room) : 0;
        shape.shared_bytes += kept * size_of(logits.dtype());
        launch<cross_entropy_kernel<T, n>>(gpu, shape, scores, logits, targets.data<int32_t>(), gradient_scale,
                                           weights.data<float>(), static_cast<int>(kept));
    });
}

void SummarizeLogits::cuda(Gpu& gpu) const {
    with_vecs(logits.columns(), reads(logits), [&]<class T, int n>(Vecs<T, n>) {
        launch<summarize_logits_kernel<T, n>>(gpu, one_block_each(logits, n), summary, logits, targets.data<int32_t>(),
                                              first_id);
    });
}

void SplitCrossEntropy::cuda(Gpu& gpu) const {
    with_vecs(logits.columns(), reads(logits), [&]<class T, int n>(Vecs<T, n>) {
        launch<split_cross_entropy_kernel<T, n>>(gpu, one_block_each(logits, n), scores, logits, summaries,
                                                 targets.data<int32_t>(), first_id, gradient_scale,
                                                 weights.data<float>());
    });
}

}  // namespace titanite
