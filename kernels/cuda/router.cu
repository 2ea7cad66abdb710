// Routing is little work, and is limited by latency. The two combines are limited by memory bandwidth.
#include "kernels/cuda/softmax.cuh"
#include "kernels/router.h"

namespace titanite {
namespace {

using namespace cuda;

// A warp owns a token. Positive floats compare as their bits do, so a probability's bits followed by the expert's
// number counted downwards make a key that orders the experts, with no ties. Even NaN then chooses k different ones.
__global__ void router_kernel(Matrix<float> weights, Matrix<int32_t> experts, Matrix<const float> logits,
                              bool normalize) {
    const int64_t token = thread_index() / warp_size;
    if (token >= logits.rows) return;
    const int count = static_cast<int>(logits.columns);
    const Softmax p(logits[token], count);
    int64_t last = INT64_MAX;
    float total = 0;
    for (int j = 0; j < experts.columns; j++) {
        int64_t best = 0;
        for (int e = lane(); e < count; e += warp_size) {
            const int64_t key = static_cast<int64_t>(__float_as_uint(fabsf(p(e)))) << 32 | (count - e);
            if (key < last) best = max(best, key);
        }
        last = warp_reduce<Max>(best);
        if (lane() != 0) continue;
        experts[token][j] = count - static_cast<int32_t>(last);
        total += weights[token][j] = __uint_as_float(last >> 32);
    }
    if (lane() != 0 || !normalize) return;
    for (int j = 0; j < experts.columns; j++) weights[token][j] /= total;
}

// A warp owns a token.
template <class T>
__global__ void router_backward_kernel(Matrix<T> dlogits, Matrix<const float> dweights, Matrix<const float> weights,
                                       Matrix<const int32_t> experts, Matrix<const float> logits, bool normalize) {
    const int64_t token = thread_index() / warp_size;
    if (token >= logits.rows) return;
    const int count = static_cast<int>(logits.columns);
    const Softmax p(logits[token], count);
    float expected = 0;
    for (int j = 0; j < experts.columns; j++) expected += weights[token][j] * dweights[token][j];
    for (int e = lane(); e < count; e += warp_size) {
        float gradient = normalize ? 0 : -p(e) * expected;
        for (int j = 0; j < experts.columns; j++) {
            if (experts[token][j] == e) gradient = weights[token][j] * (dweights[token][j] - expected);
        }
        store(dlogits[token] + e, Pack<1>{{gradient}});
    }
}

// A block owns an expert, and reads all the choices twice; each of its warps has a stretch of them. The first pass
// counts those that come before the warp's in the sorted order, and the second gives out slots from there.
__global__ void __launch_bounds__(1024) sort_by_expert_kernel(int32_t* offsets, int32_t* slots, int32_t* tokens,
                                                              const int32_t* experts, int choices, int k) {
    const int expert = static_cast<int>(blockIdx.x);
    const int warps = static_cast<int>(blockDim.x / warp_size);
    const int stretch = static_cast<int>(divide_up(choices, warps));
    const int begin = warp() * stretch;
    const int end = min(begin + stretch, choices);

    int lower = 0;
    int equal = 0;
#pragma unroll 4
    for (int choice = begin + lane(); choice < end; choice += warp_size) {
        lower += experts[choice] < expert ? 1 : 0;
        equal += experts[choice] == expert ? 1 : 0;
    }
    lower = warp_reduce(lower);
    equal = warp_reduce(equal);
    auto* counts = static_cast<int*>(dynamic_shared());
    if (lane() == 0) {
        counts[warp()] = lower;
        counts[warps + warp()] = equal;
    }
    __syncthreads();
    int slot = 0;
    for (int i = 0; i < warps + warp(); i++) slot += counts[i];
    if (threadIdx.x == 0) offsets[expert] = slot;

    for (int first = begin; first < end; first += warp_size) {
        const int choice = first + lane();
        const bool chosen = choice < end && experts[choice] == expert;
        const unsigned all = __ballot_sync(all_lanes, chosen);
        if (chosen) {
            const int mine = slot + __popc(all & ((1U << lane()) - 1));
            slots[choice] = mine;
            tokens[mine] = choice / k;
        }
        slot += __popc(all);
    }
}

// A thread owns one pack of a token.
template <class T, int n>
__global__ void combine_kernel(Matrix<T> out, Matrix<const T> sorted, Matrix<const int32_t> slots,
                               Matrix<const float> weights, Matrix<const T> base) {
    const auto [token, column] = my_pack<n>(out.columns);
    if (token >= out.rows) return;
    Pack<n> sum;
#pragma unroll 4
    for (int j = 0; j < slots.columns; j++)
        sum.add(load<n>(sorted[slots[token][j]] + column), weights ? weights[token][j] : 1);
    if (base) sum.add(load<n>(base[token] + column));
    store(out[token] + column, sum);
}

// A warp owns one choice of a token.
template <class T, int n>
__global__ void combine_backward_kernel(Matrix<T> dsorted, Matrix<float> dweights, Matrix<const T> dy,
                                        Matrix<const T> sorted, Matrix<const int32_t> slots,
                                        Matrix<const float> weights) {
    const int64_t token = thread_index() / warp_size / slots.columns;
    const int64_t j = thread_index() / warp_size % slots.columns;
    if (token >= dy.rows) return;
    const int32_t slot = slots[token][j];
    const float weight = weights[token][j];
    float dot = 0;
    for (int column = lane() * n; column < dy.columns; column += warp_size * n) {
        Pack<n> dout = load<n>(dy[token] + column);
        const Pack<n> result = load<n>(sorted[slot] + column);
        for (int i = 0; i < n; i++) {
            dot += dout[i] * result[i];
            dout[i] *= weight;
        }
        store(dsorted[slot] + column, dout);
    }
    dot = warp_reduce(dot);
    if (lane() == 0) dweights[token][j] = dot;
}

}  // namespace

void RouterForward::cuda(Gpu& gpu) const {
    launch<router_kernel>(gpu, one_thread_each(logits.rows() * warp_size), weights, experts, logits, normalize);
}

void RouterBackward::cuda(Gpu& gpu) const {
    with_float_type(dlogits.dtype(), [&]<class T>(T) {
        launch<router_backward_kernel<T>>(gpu, one_thread_each(dlogits.rows() * warp_size), dlogits, dweights,
                                          forward.weights, forward.experts, forward.logits, forward.normalize);
    });
}

// The block after the last expert's finds that every choice comes before its own, and so writes the last offset.
void SortByExpert::cuda(Gpu& gpu) const {
    const Shape shape{offsets.size(), threads_for(experts.size() / 8, 1024), 2 * 32 * sizeof(int)};
    launch<sort_by_expert_kernel>(gpu, shape, offsets.data<int32_t>(), slots.data<int32_t>(), tokens.data<int32_t>(),
                                  experts.data<int32_t>(), experts.size(), experts.columns());
}

void CombineForward::cuda(Gpu& gpu) const {
    with_packs(out.columns(), reads(out, sorted, base), [&]<class T, int n>(Packs<T, n>) {
        launch<combine_kernel<T, n>>(gpu, one_thread_each(out.size() / n), out, sorted, slots, weights, base);
    });
}

void CombineBackward::cuda(Gpu& gpu) const {
    with_packs(dy.columns(), reads(dsorted, dy, sorted), [&]<class T, int n>(Packs<T, n>) {
        launch<combine_backward_kernel<T, n>>(gpu, one_thread_each(slots.size() * warp_size), dsorted, dweights, dy,
                                              sorted, slots, weights);
    });
}

}  // namespace titanite
