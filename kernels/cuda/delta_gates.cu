// There are only two numbers for each token and head, so latency is the limit, and these use the exact functions.
#include "kernels/cuda/reduce.cuh"
#include "kernels/delta_rule.h"

namespace titanite {
namespace {

using namespace cuda;

template <class T>
struct GateInputs {
    explicit GateInputs(const DeltaGatesForward& op)
        : a(op.a), b(op.b), a_log(op.a_log.data<T>()), dt_bias(op.dt_bias.data<T>()) {}

    __device__ float rate(int64_t head) const { return expf(load<1>(a_log + head)[0]); }
    __device__ float biased_a(int64_t token, int64_t head) const {
        return load<1>(a[token] + head)[0] + load<1>(dt_bias + head)[0];
    }
    __device__ float minus_b(int64_t token, int64_t head) const { return -load<1>(b[token] + head)[0]; }

    Matrix<const T> a, b;
    const T* a_log;
    const T* dt_bias;
};

__device__ float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// A thread owns one head of one token.
template <class T>
__global__ void delta_gates_kernel(Matrix<float> gates, GateInputs<T> in) {
    const auto [token, head] = my_vec<1>(in.a.columns);
    if (token >= gates.rows) return;
    gates[token][head] = -in.rate(head) * softplus(in.biased_a(token, head));
    gates[token][in.a.columns + head] = -softplus(in.minus_b(token, head));
}

// A block owns one head.
template <class T>
__global__ void __launch_bounds__(1024)
    delta_gates_backward_kernel(Matrix<T> da, Matrix<T> db, float* da_log, float* ddt_bias, Matrix<const float> dgates,
                                Matrix<const float> gates, GateInputs<T> in) {
    const int64_t head = blockIdx.x;
    const float rate = in.rate(head);
    float log_sum = 0, bias_sum = 0;
    for (int64_t token = threadIdx.x; token < da.rows; token += blockDim.x) {
        const float dg = dgates[token][head];
        const float dbiased = -dg * rate * sigmoid(in.biased_a(token, head));
        store(da[token] + head, Vec<1>{{dbiased}});
        store(db[token] + head, Vec<1>{{dgates[token][da.columns + head] * sigmoid(in.minus_b(token, head))}});
        log_sum += dg * gates[token][head];
        bias_sum += dbiased;
    }
    log_sum = block_reduce(log_sum);
    bias_sum = block_reduce(bias_sum);
    if (threadIdx.x != 0) return;
    da_log[head] += log_sum;
    ddt_bias[head] += bias_sum;
}

}  // namespace

void DeltaGatesForward::cuda(Gpu& gpu) const {
    with_float_type(a.dtype(), [&]<class T>(T) {
        launch<delta_gates_kernel<T>>(gpu, one_thread_each(a.size()), gates, GateInputs<T>(*this));
    });
}

void DeltaGatesBackward::cuda(Gpu& gpu) const {
    with_float_type(da.dtype(), [&]<class T>(T) {
        launch<delta_gates_backward_kernel<T>>(gpu, {da.columns(), threads_for(da.rows(), 1024), reduce_bytes}, da, db,
                                               da_log.data<float>(), ddt_bias.data<float>(), dgates, forward.gates,
                                               GateInputs<T>(forward));
    });
}

}  // namespace titanite
