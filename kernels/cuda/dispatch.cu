// Latency limits the sort, and memory bandwidth the rest. Threads go by tokens and not by sorted rows, so the rows that
// stay unused cost nothing.
#include "kernels/cuda/reduce.cuh"
#include "kernels/dispatch.h"

namespace titanite {
namespace {

using namespace cuda;

// A block owns an expert, and reads all the choices twice; each of its warps has a stretch of them. The first pass
// counts those that come before the warp's in the sorted order, and the second gives out slots from there. One more
// block, after the last expert's, has the choices of all other experts.
__global__ void __launch_bounds__(1024)
    sort_by_expert_kernel(int32_t* offsets, int32_t* slots, const int32_t* experts, int choices, int first_expert) {
    constexpr int at_once = 8;  // loads in flight for each lane
    const unsigned others = gridDim.x - 1;
    const int warps = static_cast<int>(blockDim.x / warp_size);
    const int stretch = static_cast<int>(divide_up(choices, warps));
    const int begin = warp() * stretch;
    const int end = min(begin + stretch, choices);
    // Calls body(choice, the block that owns it). The lanes stay together, so some go past the end.
    const auto for_my_choices = [&](const auto& body) {
        for (int first = begin; first < end; first += at_once * warp_size) {
            unsigned owners[at_once];
            for (int i = 0; i < at_once; i++) {
                const int choice = first + i * warp_size + lane();
                const auto place = static_cast<unsigned>(experts[min(choice, end - 1)] - first_expert);
                owners[i] = choice >= end ? gridDim.x : place < others ? place : others;
            }
#pragma unroll
            for (int i = 0; i < at_once; i++) body(first + i * warp_size + lane(), owners[i]);
        }
    };

    int lower = 0;
    int equal = 0;
    for_my_choices([&](int /*choice*/, unsigned owner) {
        lower += owner < blockIdx.x ? 1 : 0;
        equal += owner == blockIdx.x ? 1 : 0;
    });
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
    if (threadIdx.x == 0) offsets[blockIdx.x] = slot;

    for_my_choices([&](int choice, unsigned owner) {
        const unsigned mine = __ballot_sync(all_lanes, owner == blockIdx.x);
        if (owner == blockIdx.x) slots[choice] = owner == others ? -1 : slot + __popc(mine & ((1U << lane()) - 1));
        slot += __popc(mine);
    });
}

// In these two a thread owns one vec of a token.
template <class T, int n>
__global__ void dispatch_kernel(Matrix<T> sorted, Matrix<const T> x, Matrix<const int32_t> slots) {
    const auto [token, column] = my_vec<n>(x.columns);
    if (token >= x.rows) return;
    const Vec<n> values = load<n>(x[token] + column);
#pragma unroll 4
    for (int j = 0; j < slots.columns; j++) {
        if (const int32_t slot = slots[token][j]; slot >= 0) store(sorted[slot] + column, values);
    }
}

template <class T, int n>
__global__ void combine_kernel(Matrix<T> out, Matrix<const T> sorted, Matrix<const int32_t> slots) {
    const auto [token, column] = my_vec<n>(out.columns);
    if (token >= out.rows) return;
    Vec<n> sum;
#pragma unroll 4
    for (int j = 0; j < slots.columns; j++) {
        const int32_t slot = slots[token][j];
        sum.add(slot >= 0 ? load<n>(sorted[slot] + column) : Vec<n>{});
    }
    store(out[token] + column, sum);
}

// In these two a warp owns one choice of a token.
__device__ Place my_choice(int64_t k) { return {thread_index() / warp_size / k, thread_index() / warp_size % k}; }

template <class T, int n>
__global__ void expert_swiglu_kernel(Matrix<T> hidden, Matrix<const T> gate_up, Matrix<const float> weights,
                                     Matrix<const int32_t> slots) {
    const auto [token, j] = my_choice(slots.columns);
    if (token >= slots.rows || slots[token][j] < 0) return;
    const int32_t slot = slots[token][j];
    const float weight = weights[token][j];
    for (int column = lane() * n; column < hidden.columns; column += warp_size * n) {
        const Vec<n> gate = load<n>(gate_up[slot] + column);
        Vec<n> y = load<n>(gate_up[slot] + hidden.columns + column);
        for (int i = 0; i < n; i++) y[i] = weight * (gate[i] * sigmoid(gate[i]) * y[i]);
        store(hidden[slot] + column, y);
    }
}

template <class T, int n>
__global__ void expert_swiglu_backward_kernel(Matrix<T> dgate_up, Matrix<float> dweights, Matrix<T> hidden,
                                              Matrix<const T> dhidden, Matrix<const T> gate_up,
                                              Matrix<const float> weights, Matrix<const int32_t> slots) {
    const auto [token, j] = my_choice(slots.columns);
    if (token >= slots.rows) return;
    const int32_t slot = slots[token][j];
    const float weight = weights[token][j];
    const int64_t width = hidden.columns;
    float dweight = 0;
    for (int column = lane() * n; slot >= 0 && column < width; column += warp_size * n) {
        const Vec<n> gate = load<n>(gate_up[slot] + column);
        const Vec<n> up = load<n>(gate_up[slot] + width + column);
        const Vec<n> dout = load<n>(dhidden[slot] + column);
        Vec<n> dgate;
        Vec<n> dup;
        Vec<n> y;
        for (int i = 0; i < n; i++) {
            const float s = sigmoid(gate[i]);
            const float unweighted = gate[i] * s * up[i];
            dweight += dout[i] * unweighted;
            dgate[i] = weight * dout[i] * up[i] * s * (1 + gate[i] * (1 - s));
            dup[i] = weight * dout[i] * gate[i] * s;
            y[i] = weight * unweighted;
        }
        store(dgate_up[slot] + column, dgate);
        store(dgate_up[slot] + width + column, dup);
        store(hidden[slot] + column, y);
    }
    dweight = warp_reduce(dweight);
    if (lane() == 0) dweights[token][j] = dweight;
}

}  // namespace

void SortByExpert::cuda(Gpu& gpu) const {
    const Shape shape{offsets.size(), threads_for(experts.size() / 8, 1024), 2 * 32 * sizeof(int)};
    launch<sort_by_expert_kernel>(gpu, shape, offsets.data<int32_t>(), slots.data<int32_t>(), experts.data<int32_t>(),
                                  experts.size(), first_expert);
}

void Dispatch::cuda(Gpu& gpu) const {
    with_vecs(x.columns(), reads(sorted, x), [&]<class T, int n>(Vecs<T, n>) {
        launch<dispatch_kernel<T, n>>(gpu, one_thread_each(x.size() / n), sorted, x, slots.of);
    });
}

void Combine::cuda(Gpu& gpu) const {
    with_vecs(out.columns(), reads(out, sorted), [&]<class T, int n>(Vecs<T, n>) {
        launch<combine_kernel<T, n>>(gpu, one_thread_each(out.size() / n), out, sorted, slots.of);
    });
}

void ExpertSwiglu::cuda(Gpu& gpu) const {
    with_vecs(hidden.columns(), reads(hidden, gate_up), [&]<class T, int n>(Vecs<T, n>) {
        launch<expert_swiglu_kernel<T, n>>(gpu, one_thread_each(weights.size() * warp_size), hidden, gate_up, weights,
                                           slots.of);
    });
}

void ExpertSwigluBackward::cuda(Gpu& gpu) const {
    with_vecs(dhidden.columns(), reads(dgate_up, dhidden, forward.hidden, forward.gate_up),
              [&]<class T, int n>(Vecs<T, n>) {
                  launch<expert_swiglu_backward_kernel<T, n>>(gpu, one_thread_each(dweights.size() * warp_size),
                                                              dgate_up, dweights, forward.hidden, dhidden,
                                                              forward.gate_up, forward.weights, forward.slots.of);
              });
}

}  // namespace titanite
