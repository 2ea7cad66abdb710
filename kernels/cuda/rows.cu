// Unless a kernel says otherwise, a thread owns one vec of a row. Memory bandwidth is the limit.
#include "kernels/cuda/reduce.cuh"
#include "kernels/elementwise.h"
#include "kernels/rows.h"

namespace titanite {
namespace {

using namespace cuda;

template <class T, int n>
__global__ void gather_rows_kernel(Matrix<T> out, Matrix<const T> table, const int32_t* rows) {
    const auto [i, column] = my_vec<n>(out.columns);
    if (i >= out.rows) return;
    store(out[i] + column, rows[i] < 0 ? Vec<n>{} : load<n>(table[rows[i]] + column));
}

template <class T, int n>
__global__ void add_to_rows_kernel(Matrix<T> table, Matrix<const T> x, const int32_t* rows) {
    const auto [i, column] = my_vec<n>(x.columns);
    if (i >= x.rows) return;
    T* place = table[rows[i]] + column;
    Vec<n> sum = load<n>(place);
    sum.add(load<n>(x[i] + column));
    store(place, sum);
}

// Atomic additions would sum a repeated id's gradients in any order. Instead the tokens that share an id are linked
// into a chain, which the first of them follows. All zeros means a token in no chain.
struct ChainLink {
    int32_t is_first;
    int32_t next;  // 0 at the end
};

// A warp owns a token, and looks back 32 at a time for the last one with its id. The ids stay in the cache.
__global__ void embedding_backward_link_kernel(ChainLink* links, const int32_t* ids, int64_t tokens,
                                               int32_t padding_id) {
    const auto token = static_cast<int32_t>(thread_index() / warp_size);
    if (token >= tokens || ids[token] < 0 || ids[token] == padding_id) return;
    const int32_t id = ids[token];
    for (int32_t nearest = token - 1; nearest >= 0; nearest -= warp_size) {
        const unsigned same = __ballot_sync(all_lanes, nearest >= lane() && ids[nearest - lane()] == id);
        if (same == 0) continue;
        if (lane() == 0) links[nearest - (__ffs(same) - 1)].next = token;
        return;
    }
    if (lane() == 0) links[token].is_first = 1;
}

template <class T, int n>
__global__ void embedding_backward_kernel(Matrix<float> dtable, Matrix<const T> dy, const int32_t* ids,
                                          const ChainLink* links) {
    auto [token, column] = my_vec<n>(dy.columns);
    if (token >= dy.rows || links[token].is_first == 0) return;
    float* place = dtable[ids[token]] + column;
    Vec<n> sum = load<n>(place);
    do {
        sum.add(load<n>(dy[token] + column));
        token = links[token].next;
    } while (token != 0);
    store(place, sum);
}

}  // namespace

void GatherRows::cuda(Gpu& gpu) const {
    with_vecs(out.columns(), reads(out, table), [&]<class T, int n>(Vecs<T, n>) {
        launch<gather_rows_kernel<T, n>>(gpu, one_thread_each(out.size() / n), out, table, rows.data<int32_t>());
    });
}

void AddToRows::cuda(Gpu& gpu) const {
    with_vecs(x.columns(), reads(table, x), [&]<class T, int n>(Vecs<T, n>) {
        launch<add_to_rows_kernel<T, n>>(gpu, one_thread_each(x.size() / n), table, x, rows.data<int32_t>());
    });
}

void EmbeddingBackward::cuda(Gpu& gpu) const {
    const Tensor memory = gpu.scratch(DType::uint8, ids.size(), sizeof(ChainLink));
    auto* links = reinterpret_cast<ChainLink*>(memory.address());
    Zero{memory}.cuda(gpu);
    launch<embedding_backward_link_kernel>(gpu, one_thread_each(ids.size() * warp_size), links, ids.data<int32_t>(),
                                           ids.size(), padding_id);
    with_vecs(dy.columns(), reads(dy, dtable), [&]<class T, int n>(Vecs<T, n>) {
        launch<embedding_backward_kernel<T, n>>(gpu, one_thread_each(dy.size() / n), dtable, dy, ids.data<int32_t>(),
                                                links);
    });
}

}  // namespace titanite
