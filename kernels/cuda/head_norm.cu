// A team of lanes owns one head of one token. Its second pass finds the head in the cache, so memory bandwidth is the
// limit.
#include "kernels/cuda/reduce.cuh"
#include "kernels/head_norm.h"

namespace titanite {
namespace {

using namespace cuda;

template <class T>
struct NormedHeads {
    Matrix<const T> x;
    const T* weight;
    Matrix<const T> gate;
    int size;
    int per_token;
    int lanes;  // in a team
    float eps;
    float scale;
};

// A team past the last head has no vecs, but still takes part in shuffles.
template <class T, int n>
struct NormedHead {
    __device__ NormedHead(const NormedHeads<T>& all, int64_t index)
        : token(index / all.per_token),
          column(static_cast<int>(index % all.per_token) * all.size),
          end(token < all.x.rows ? all.size : 0),
          lanes(all.lanes) {}

    template <class Body>
    __device__ void for_my_vecs(const Body& body) const {
        for (int i = lane() % lanes * n; i < end; i += lanes * n) body(i);
    }
    template <class Element>
    __device__ Element* at(const Matrix<Element>& matrix, int i) const {
        return matrix[token] + column + i;
    }

    int64_t token;
    int column;
    int end;
    int lanes;
};

template <class T, int n>
__global__ void head_norm_kernel(Matrix<T> out, NormedHeads<T> all) {
    const NormedHead<T, n> head(all, thread_index() / all.lanes);
    float squares = 0;
    head.for_my_vecs([&](int at) {
        const Vec<n> x = load<n>(head.at(all.x, at));
        for (int i = 0; i < n; i++) squares += x[i] * x[i];
    });
    const float scale = all.scale * rsqrtf(warp_reduce(squares, all.lanes) / static_cast<float>(all.size) + all.eps);
    head.for_my_vecs([&](int at) {
        Vec<n> y = load<n>(head.at(all.x, at));
        for (int i = 0; i < n; i++) y[i] *= scale;
        if (all.weight != nullptr) {
            const Vec<n> w = load<n>(all.weight + at), z = load<n>(head.at(all.gate, at));
            for (int i = 0; i < n; i++) y[i] *= w[i] * z[i] * sigmoid(z[i]);
        }
        store(head.at(out, at), y);
    });
}

// The teams of the whole grid take the heads in turn. Each adds up its own dweight in shared memory, and at the end the
// block leaves their sum in its row of `parts`.
template <class T, int n>
__global__ void __launch_bounds__(usual_threads)
    head_norm_backward_kernel(Matrix<T> dx, Matrix<T> dgate, Matrix<float> parts, Matrix<const T> dy,
                              NormedHeads<T> all) {
    const int teams = static_cast<int>(blockDim.x) / all.lanes, team = static_cast<int>(threadIdx.x) / all.lanes;
    auto* sums = static_cast<float*>(dynamic_shared());
    for (unsigned i = threadIdx.x; i < teams * parts.columns; i += blockDim.x) sums[i] = 0;
    __syncthreads();

    for (int64_t first = int64_t{blockIdx.x} * teams; first < dx.rows * all.per_token;
         first += int64_t{gridDim.x} * teams) {
        const NormedHead<T, n> head(all, first + team);
        const auto dnormed = [&](int at) {
            Vec<n> dn = load<n>(head.at(dy, at));
            if (all.weight == nullptr) return dn;
            const Vec<n> w = load<n>(all.weight + at), z = load<n>(head.at(all.gate, at));
            for (int i = 0; i < n; i++) dn[i] *= w[i] * z[i] * sigmoid(z[i]);
            return dn;
        };
        float squares = 0, along_x = 0;
        head.for_my_vecs([&](int at) {
            const Vec<n> x = load<n>(head.at(all.x, at)), dn = dnormed(at);
            for (int i = 0; i < n; i++) {
                squares += x[i] * x[i];
                along_x += dn[i] * x[i];
            }
        });
        const float share = 1 / static_cast<float>(all.size);
        const float r = rsqrtf(warp_reduce(squares, all.lanes) * share + all.eps), scale = r * all.scale;
        along_x = warp_reduce(along_x, all.lanes) * r * r * share;

        head.for_my_vecs([&](int at) {
            const Vec<n> x = load<n>(head.at(all.x, at));
            Vec<n> din = dnormed(at);
            if (all.weight != nullptr) {
                const Vec<n> w = load<n>(all.weight + at), z = load<n>(head.at(all.gate, at));
                Vec<n> dz = load<n>(head.at(dy, at)), dweight = load<n>(sums + team * all.size + at);
                for (int i = 0; i < n; i++) {
                    const float s = sigmoid(z[i]), both = dz[i] * x[i] * scale * s;
                    dweight[i] += both * z[i];
                    dz[i] = both * w[i] * (1 + z[i] * (1 - s));
                }
                store(sums + team * all.size + at, dweight);
                store(head.at(dgate, at), dz);
            }
            for (int i = 0; i < n; i++) din[i] = (din[i] - x[i] * along_x) * scale;
            store(head.at(dx, at), din);
        });
    }
    __syncthreads();
    for (unsigned i = threadIdx.x; i < parts.columns; i += blockDim.x) {
        float total = 0;
        for (int other = 0; other < teams; other++) total += sums[other * parts.columns + i];
        parts[blockIdx.x][i] = total;
    }
}

// Calls body(Vecs<T, n>{}, heads, a grid with a team for each head).
template <class Body>
void with_normed_heads(const HeadNormInputs& in, const TensorList& tensors, const Body& body) {
    with_vecs(in.head_size, tensors, [&]<class T, int n>(Vecs<T, n> vecs) {
        const auto size = static_cast<int>(in.head_size);
        const NormedHeads<T> heads{in.x,
                                   in.weight.data<T>(),
                                   in.gate,
                                   size,
                                   static_cast<int>(in.x.columns() / size),
                                   team_for(size / n),
                                   in.eps,
                                   in.scale};
        body(vecs, heads, one_thread_each(in.x.size() / size * heads.lanes));
    });
}

}  // namespace

void HeadNormForward::cuda(Gpu& gpu) const {
    with_normed_heads(in, reads(out, in.x, in.weight, in.gate),
                      [&]<class T, int n>(Vecs<T, n>, const NormedHeads<T>& heads, const Shape& shape) {
                          launch<head_norm_kernel<T, n>>(gpu, shape, out, heads);
                      });
}

void HeadNormBackward::cuda(Gpu& gpu) const {
    with_normed_heads(in, reads(dx, dgate, dy, in.x, in.weight, in.gate),
                      [&]<class T, int n>(Vecs<T, n>, const NormedHeads<T>& heads, Shape shape) {
                          if (dweight) shape.blocks = summing_blocks(gpu, shape.blocks, shape.threads, dweight.size());
                          shape.shared_bytes = shape.threads / heads.lanes * dweight.bytes();
                          const Tensor parts = gpu.scratch(DType::fp32, shape.blocks, dweight.size());
                          launch<head_norm_backward_kernel<T, n>>(gpu, shape, dx, dgate, parts, dy, heads);
                          if (dweight) finish_sums(gpu, parts, dweight);
                      });
}

}  // namespace titanite
