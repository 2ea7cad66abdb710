// The gated delta rule's forward pass on a GPU, from its definition to matmuls. kernels/delta_rule.h has both forms:
//
//     S = exp(g) S        u = β (v - k S)        S += kᵀ u        out = q S / sqrt(dk)
//
// The state's columns never meet, so they are what can run at once. Each rung also keeps the state that enters every 64
// tokens, as the backward pass needs.
#include "kernels/bench/ladders/element.cuh"
#include "kernels/bench/ladders/rungs.h"
#include "kernels/cuda/reduce.cuh"

namespace titanite::bench {
namespace {

using namespace cuda;

template <class T>
struct Rule {
    explicit Rule(const DeltaRuleForward& op)
        : out(op.out),
          states(op.states),
          q(op.in.q),
          k(op.in.k),
          v(op.in.v),
          gates(op.in.gates),
          offsets(op.in.offsets.data<int32_t>()),
          columns(op.in.sequences() * op.out.columns()),
          heads(static_cast<int>(op.in.value_heads())),
          sharing(static_cast<int>(heads / op.in.key_heads)),
          dk(static_cast<int>(op.in.key_size())),
          dv(static_cast<int>(op.in.value_size())),
          scale(op.in.scale()) {}

    Matrix<T> out, states;
    Matrix<const T> q, k, v;
    Matrix<const float> gates;
    const int32_t* offsets;
    int64_t columns;  // of all the sequences' states
    int heads, sharing, dk, dv;
    float scale;
};

// One column of one head's state, in one sequence.
template <class T>
struct Column {
    __device__ Column(const Rule<T>& rule, int64_t number)
        : in(rule),
          sequence(static_cast<int>(number / in.out.columns)),
          column(static_cast<int>(number % in.out.columns)),
          head(column / in.dv),
          start(in.offsets[sequence]),
          end(in.offsets[sequence + 1]) {}

    __device__ float q(int t, int i) const { return get(in.q[t] + head / in.sharing * in.dk + i); }
    __device__ float k(int t, int i) const { return get(in.k[t] + head / in.sharing * in.dk + i); }
    __device__ float decay(int t) const { return expf(in.gates[t][head]); }
    __device__ float correction(int t, float read) const {
        return expf(in.gates[t][in.heads + head]) * (get(in.v[t] + column) - read);
    }
    __device__ void keep(int t, int i, float value) const {
        if ((t - start) % delta_chunk != 0) return;
        const int64_t slot = start / delta_chunk + sequence + (t - start) / delta_chunk;
        put(in.states[(slot * in.heads + head) * in.dk + i] + column % in.dv, value);
    }

    const Rule<T>& in;
    int sequence, column, head, start, end;
};

// 1. tokens. A thread owns a column, which lies in global memory, and reads and writes all of it for each token. A long
// sequence has only a few thousand columns, too few to hide that latency.
template <class T>
__global__ void state_in_memory_kernel(Rule<T> in, Matrix<float> state) {
    const int64_t me = thread_index();
    if (me >= in.columns) return;
    const Column<T> mine(in, me);
    for (int i = 0; i < in.dk; i++) state[i][me] = 0;
    for (int t = mine.start; t < mine.end; t++) {
        const float decay = mine.decay(t);
        float read = 0, out = 0;
        for (int i = 0; i < in.dk; i++) {
            mine.keep(t, i, state[i][me]);
            read += mine.k(t, i) * decay * state[i][me];
        }
        const float u = mine.correction(t, read);
        for (int i = 0; i < in.dk; i++) {
            state[i][me] = decay * state[i][me] + mine.k(t, i) * u;
            out += mine.q(t, i) * state[i][me];
        }
        put(in.out[t] + mine.column, in.scale * out);
    }
}

// 2. registers. A warp owns a column, a few elements to a lane, and the state never leaves its registers. But each
// token still waits for the sum of the one before, and for its own loads, and the tensor cores stand idle.
template <class T>
__global__ void state_in_registers_kernel(Rule<T> in) {
    constexpr int each = largest_gpu_delta_key / warp_size;
    if (thread_index() / warp_size >= in.columns) return;
    const Column<T> mine(in, thread_index() / warp_size);
    float state[each] = {};
    for (int t = mine.start; t < mine.end; t++) {
        const float decay = mine.decay(t);
        float k[each] = {}, read = 0, out = 0;
#pragma unroll
        for (int own = 0; own < each; own++) {
            const int i = own * warp_size + lane();
            if (i >= in.dk) continue;
            mine.keep(t, i, state[own]);
            k[own] = mine.k(t, i);
            state[own] *= decay;
            read += k[own] * state[own];
        }
        const float u = mine.correction(t, warp_reduce(read));
#pragma unroll
        for (int own = 0; own < each; own++) {
            const int i = own * warp_size + lane();
            state[own] += k[own] * u;
            if (i < in.dk) out += mine.q(t, i) * state[own];
        }
        out = warp_reduce(out);
        if (lane() == 0) put(in.out[t] + mine.column, in.scale * out);
    }
}

// 3. product, in kernels/cuda/delta_rule_forward.cu. A step takes 64 tokens, as matmuls on the tensor cores, and all
// that does not need the state is done for every chunk at once.

int64_t state_bytes(const DeltaRuleForward& op) { return 4 * op.in.key_size() * op.in.sequences() * op.out.columns(); }

void run_in_memory(Gpu& gpu, const DeltaRuleForward& op) {
    with_float_type(op.out.dtype(), [&]<class T>(T) {
        const Rule<T> rule(op);
        launch<state_in_memory_kernel<T>>(gpu, one_thread_each(rule.columns), rule,
                                          gpu.scratch(DType::fp32, rule.dk, rule.columns));
    });
}

void run_in_registers(Gpu& gpu, const DeltaRuleForward& op) {
    with_float_type(op.out.dtype(), [&]<class T>(T) {
        const Rule<T> rule(op);
        launch<state_in_registers_kernel<T>>(gpu, one_thread_each(rule.columns * warp_size), rule);
    });
}

}  // namespace

Rungs<DeltaRuleForward> delta_rule_cuda_rungs() {
    return {{.name = "tokens",
             .idea = "token by token, with a thread for each column",
             .cuda = run_in_memory,
             .gpu_scratch_bytes = state_bytes},
            {.name = "registers", .idea = "a warp keeps a column in its registers", .cuda = run_in_registers},
            {.name = "product", .idea = "chunks of 64 tokens, on the tensor cores"}};
}

}  // namespace titanite::bench
