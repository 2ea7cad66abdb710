// A team of lanes owns one head of one token, and a lane holds both halves of its pairs. Memory bandwidth is the limit.
// The columns that do not turn are paired among themselves likewise, with an angle of 0.
#include <numeric>

#include "kernels/cuda/reduce.cuh"
#include "kernels/rope.h"

namespace titanite {
namespace {

using namespace cuda;

// A thread owns one angle. These can be large, so the sine is the exact kind.
__global__ void rope_table_kernel(Matrix<float> table, Matrix<const int32_t> positions, const float* frequencies,
                                  const int32_t* axes) {
    const int64_t half = table.columns / 2;
    const auto [token, pair] = my_vec<1>(half);
    if (token >= table.rows) return;
    const float angle = static_cast<float>(positions[token][axes[pair]]) * frequencies[pair];
    sincosf(angle, table[token] + half + pair, table[token] + pair);
}

// Where a pair lies in its head.
struct Pair {
    int first;
    int gap;  // to the second
    bool turns;
};

// n pairs of one head: the first of each, then the second.
template <int n>
struct Pairs {
    template <class T>
    __device__ static Pairs at(const T* head, Pair pair) {
        return {{load<n>(head + pair.first), load<n>(head + pair.first + pair.gap)}};
    }

    template <class T>
    __device__ void store_at(T* head, Pair pair) const {
        store(head + pair.first, halves[0]);
        store(head + pair.first + pair.gap, halves[1]);
    }

    __device__ float& operator[](int i) { return halves[i / n][i % n]; }

    // By a token's row of the table. Forwards if direction is 1, and backwards if it is -1.
    __device__ Pairs turned(const float* table, Pair pair, float direction) const {
        if (!pair.turns) return *this;
        const Pairs angles = at(table, pair);
        Pairs result;
        for (int i = 0; i < n; i++) {
            const float cos = angles.halves[0][i];
            const float sin = direction * angles.halves[1][i];
            result.halves[0][i] = halves[0][i] * cos - halves[1][i] * sin;
            result.halves[1][i] = halves[1][i] * cos + halves[0][i] * sin;
        }
        return result;
    }

    Vec<n> halves[2];
};

template <class T>
struct Heads {
    Matrix<const T> qk;
    Matrix<const float> table;
    const T* q_weight;
    const T* k_weight;
    int query_heads;
    int per_token;
    int size;
    int lanes;  // in a team
    float eps;
    float offset;
};

// The head that this thread's team works on. A team past the last one has no pairs, but still takes part in shuffles.
template <class T, int n>
struct Head {
    __device__ Head(const Heads<T>& all, int64_t index)
        : token(index / all.per_token),
          half(all.size / 2),
          turning(static_cast<int>(all.table.columns / 2)),
          column(static_cast<int>(index % all.per_token) * 2 * half),
          is_query(column < all.query_heads * 2 * half),
          end(token < all.qk.rows ? half : 0),
          lanes(all.lanes) {}

    template <class Body>
    __device__ void for_my_pairs(const Body& body) const {
        for (int pair = lane() % lanes * n; pair < end; pair += lanes * n)
            body(pair < turning ? Pair{pair, turning, true} : Pair{turning + pair, half - turning, false});
    }

    __device__ float mean(float my_sum) const { return warp_reduce(my_sum, lanes) / static_cast<float>(2 * half); }

    int64_t token;
    int half;
    int turning;  // pairs
    int column;
    bool is_query;
    int end;
    int lanes;
};

template <class T, int n>
__global__ void rope_kernel(Matrix<T> out, Heads<T> all, float direction) {
    const Head<T, n> head(all, thread_index() / all.lanes);
    const auto input = [&](Pair pair) { return Pairs<n>::at(all.qk[head.token] + head.column, pair); };
    const T* weight = head.is_query ? all.q_weight : all.k_weight;
    float scale = 1;
    if (all.q_weight != nullptr) {
        float squares = 0;
        head.for_my_pairs([&](Pair pair) {
            Pairs<n> x = input(pair);
            for (int i = 0; i < 2 * n; i++) squares += x[i] * x[i];
        });
        scale = rsqrtf(head.mean(squares) + all.eps);
    }
    head.for_my_pairs([&](Pair pair) {
        Pairs<n> x = input(pair);
        if (weight != nullptr) {
            Pairs<n> w = Pairs<n>::at(weight, pair);
            for (int i = 0; i < 2 * n; i++) x[i] *= scale * (w[i] + all.offset);
        }
        x.turned(all.table[head.token], pair, direction).store_at(out[head.token] + head.column, pair);
    });
}

// The teams of the whole grid take the heads in turn. Each adds up its own dq_weight and dk_weight in shared memory,
// and at the end the block leaves their sum in its row of `parts`.
template <class T, int n>
__global__ void __launch_bounds__(usual_threads)
    rope_backward_kernel(Matrix<T> dqk, Matrix<float> parts, Heads<T> all) {
    const int teams = static_cast<int>(blockDim.x) / all.lanes;
    const int team = static_cast<int>(threadIdx.x) / all.lanes;
    auto* sums = static_cast<float*>(dynamic_shared());
    for (unsigned i = threadIdx.x; i < teams * parts.columns; i += blockDim.x) sums[i] = 0;
    __syncthreads();

    for (int64_t first = blockIdx.x * teams; first < dqk.rows * all.per_token; first += gridDim.x * teams) {
        const Head<T, n> next(all, first + gridDim.x * teams + team);  // keeps the memory busy during the arithmetic
        next.for_my_pairs([&](Pair pair) {
            for (const int column : {next.column + pair.first, next.column + pair.first + pair.gap}) {
                prefetch(all.qk[next.token] + column);
                prefetch(dqk[next.token] + column);
            }
        });
        const Head<T, n> head(all, first + team);
        const auto at = [&](const auto* row, Pair pair) { return Pairs<n>::at(row, pair); };
        const auto dnormed = [&](Pair pair) {
            return at(dqk[head.token] + head.column, pair).turned(all.table[head.token], pair, -1);
        };
        const T* weight = head.is_query ? all.q_weight : all.k_weight;
        float squares = 0;
        float sum_gx = 0;
        head.for_my_pairs([&](Pair pair) {
            Pairs<n> x = at(all.qk[head.token] + head.column, pair);
            Pairs<n> dy = dnormed(pair);
            Pairs<n> w = at(weight, pair);
            for (int i = 0; i < 2 * n; i++) {
                squares += x[i] * x[i];
                sum_gx += dy[i] * (w[i] + all.offset) * x[i];
            }
        });
        const float scale = rsqrtf(head.mean(squares) + all.eps);
        const float mean_gn = head.mean(sum_gx) * scale;

        float* my_sums = sums + team * parts.columns + (head.is_query ? 0 : 2 * head.half);
        head.for_my_pairs([&](Pair pair) {
            Pairs<n> x = at(all.qk[head.token] + head.column, pair);
            Pairs<n> dy = dnormed(pair);
            Pairs<n> w = at(weight, pair);
            Pairs<n> dweight = at(my_sums, pair);
            for (int i = 0; i < 2 * n; i++) {
                dweight[i] += dy[i] * x[i] * scale;
                dy[i] = (dy[i] * (w[i] + all.offset) - x[i] * scale * mean_gn) * scale;
            }
            dweight.store_at(my_sums, pair);
            dy.store_at(dqk[head.token] + head.column, pair);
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
void with_heads(const RopeForward& op, const Body& body) {
    const int64_t d = op.head_size();
    with_vecs(std::gcd(d, op.unturned) / 2, reads(op.out, op.qk, op.table, op.q_weight, op.k_weight),
              [&]<class T, int n>(Vecs<T, n> vecs) {
                  const Heads<T> heads{op.qk,
                                       op.table,
                                       op.q_weight.data<T>(),
                                       op.k_weight.data<T>(),
                                       static_cast<int>(op.query_heads),
                                       static_cast<int>(op.qk.columns() / d),
                                       static_cast<int>(d),
                                       team_for(d / 2 / n),
                                       op.eps,
                                       op.offset};
                  body(vecs, heads, one_thread_each(op.qk.size() / d * heads.lanes));
              });
}

void turn(Gpu& gpu, const RopeForward& op, float direction) {
    with_heads(op, [&]<class T, int n>(Vecs<T, n>, const Heads<T>& heads, const Shape& shape) {
        launch<rope_kernel<T, n>>(gpu, shape, op.out, heads, direction);
    });
}

}  // namespace

void RopeTable::cuda(Gpu& gpu) const {
    launch<rope_table_kernel>(gpu, one_thread_each(table.size() / 2), table, positions, frequencies.data<float>(),
                              axes.data<int32_t>());
}

void RopeForward::cuda(Gpu& gpu) const { turn(gpu, *this, 1); }

void RopeBackward::cuda(Gpu& gpu) const {
    if (!q_weight) return turn(gpu, {.out = dqk, .qk = dqk, .table = table, .unturned = unturned}, -1);
    const int64_t d = forward().head_size();
    with_heads(forward(), [&]<class T, int n>(Vecs<T, n>, const Heads<T>& heads, Shape shape) {
        shape.blocks = summing_blocks(gpu, shape.blocks, shape.threads, 2 * d);
        shape.shared_bytes = shape.threads / heads.lanes * 2 * d * sizeof(float);
        const Tensor parts = gpu.scratch(DType::fp32, shape.blocks, 2 * d);
        launch<rope_backward_kernel<T, n>>(gpu, shape, dqk, parts, heads);
        finish_sums(gpu, parts, dq_weight, dk_weight);
    });
}

}  // namespace titanite
