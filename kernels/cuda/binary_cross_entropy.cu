// A thread owns a sample. The launch itself takes most of the time.
#include "kernels/binary_cross_entropy.h"
#include "kernels/cuda/vec.cuh"

namespace titanite {
namespace {

using namespace cuda;

template <class T>
__global__ void binary_cross_entropy_kernel(Matrix<float> scores, T* dx, const float* x, const T* bias,
                                            const float* labels, float scale) {
    const int64_t t = thread_index();
    if (t >= scores.rows) return;
    const float z = x[t] + load<1>(bias)[0];
    scores[t][0] = fmaxf(z, 0) - labels[t] * z + log1pf(expf(-fabsf(z)));
    scores[t][1] = z;
    if (dx != nullptr) store(dx + t, Vec<1>{{scale * (1 / (1 + expf(-z)) - labels[t])}});
}

}  // namespace

void BinaryCrossEntropy::cuda(Gpu& gpu) const {
    with_float_type(bias.dtype(), [&]<class T>(T) {
        launch<binary_cross_entropy_kernel<T>>(gpu, one_thread_each(x.size()), scores, dx.data<T>(), x.data<float>(),
                                               bias.data<T>(), labels.data<float>(), scale);
    });
}

}  // namespace titanite
