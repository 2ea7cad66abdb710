// Flash attention's backward pass, in two kernels that each work out p and ds again: one whose blocks own queries and
// sum dq, and one whose blocks own keys and sum dk and dv.
//
// One kernel could do with five matmuls instead of seven, but its blocks would add to dq in any order. This way every
// sum has one owner, and runs repeat bit for bit. The limit is the bandwidth of shared memory, then the tensor cores.
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/cudnn_attention.h"

namespace titanite {
namespace {

using namespace cuda;

constexpr int warp_rows = 16;

// A warp's registers hold sums for at most 128 columns. With wider heads two warps take the same rows, and each works
// out all their scores, but only half of their gradient.
template <int d>
struct Shares {
    static constexpr int warps_to_a_row = d > 128 ? 2 : 1;
    static constexpr int block_rows = 4 / warps_to_a_row * warp_rows;
    static constexpr int columns = d / warps_to_a_row;

    __device__ static int row() { return warp() / warps_to_a_row * warp_rows; }  // this warp's first, in the tile
    __device__ static int column() { return warp() % warps_to_a_row * columns; }
};

// What is known of one query's softmax before any score is.
struct alignas(8) RowFacts {
    __device__ float p(float base2_score) const { return fast_exp2(base2_score - base2_lse); }

    float base2_lse;
    float expected_dp;  // rowsum(dout * out), the FlashAttention papers' D
};

// Those of some consecutive queries. A query past the end of its sequence gets a p of 0.
struct SomeRowFacts {
    __device__ RowFacts operator[](int i) const { return i < count ? facts[i] : RowFacts{INFINITY, 0}; }

    const RowFacts* facts;
    int count;
};

// Head by head, so that neighbouring queries lie together.
struct AllRowFacts {
    __device__ SomeRowFacts from(const Sequence& sequence, int head, int query) const {
        return {facts + head * tokens + sequence.first_query + query, sequence.queries - query};
    }

    RowFacts* facts;
    int64_t tokens;
};

// A team of lanes owns one head of one query.
template <class T, int n>
__global__ void attention_backward_facts_kernel(AllRowFacts rows, Matrix<const T> dout, Matrix<const T> out,
                                                Matrix<const float> lse, int head_size, int lanes) {
    const int64_t token = thread_index() / lanes / lse.columns;
    const int64_t head = thread_index() / lanes % lse.columns;
    float dot = 0;
    for (int i = lane() % lanes * n; i < head_size && token < out.rows; i += lanes * n) {
        const Vec<n> a = load<n>(dout[token] + head * head_size + i);
        const Vec<n> b = load<n>(out[token] + head * head_size + i);
        for (int j = 0; j < n; j++) dot += a[j] * b[j];
    }
    dot = warp_reduce(dot, lanes);
    if (token < out.rows && lane() % lanes == 0)
        rows.facts[head * rows.tokens + token] = {lse[token][head] * log2_e, dot};
}

template <class T, int d>
struct Tiles {
    struct Streamed {
        Tile<T, step_rows<T, d>, d> first, second;
    };

    Tile<T, Shares<d>::block_rows, d> first, second;  // q and dout, or k and v
    Streamed streamed[2];                             // the other two
};

template <class T, int d>
__global__ void __launch_bounds__(tile_threads, 2)
    attention_backward_queries_kernel(Matrix<T> dq, Matrix<const T> dout, AllRowFacts rows, AttentionInputs<T> in) {
    using Mine = Shares<d>;
    constexpr int block_rows = Mine::block_rows;
    constexpr int step_keys = step_rows<T, d>;
    auto& tiles = shared_tiles<Tiles<T, d>>();
    auto& q = tiles.first;
    auto& dmixed = tiles.second;
    const QueryTile tile(in, block_rows);
    const Sequence sequence(in, tile.place.group);
    if (tile.place.first >= sequence.queries) return;
    const int query = tile.place.first + Mine::row();  // the warp's first
    const int first_key = sequence.forgotten(tile.place.first);
    const int key_head = tile.head / in.sharing();

    Sums<warp_rows, Mine::columns> dq_sums;
    const SomeRowFacts ours = rows.from(sequence, tile.head, query);
    const RowFacts facts[]{ours[dq_sums.row(0)], ours[dq_sums.row(1)]};

    const auto fetch = [&](int step, int side) {
        tiles.streamed[side].first.fetch(sequence.by_key(in.k, key_head).from(first_key + step * step_keys));
        tiles.streamed[side].second.fetch(sequence.by_key(in.v, key_head).from(first_key + step * step_keys));
    };
    const auto use = [&](int step, int side) {
        const auto& [k, v] = tiles.streamed[side];
        const int key = first_key + step * step_keys;
        if (query >= sequence.queries || sequence.hides_all(query, warp_rows, key, step_keys)) return;
        Sums<warp_rows, step_keys> s;
        Sums<warp_rows, step_keys> ds;  // at first dp
        multiply<MatmulForm::a_bt>(s, q, k, Mine::row());
        multiply<MatmulForm::a_bt>(ds, dmixed, v, Mine::row());
        sequence.mask(s, query, key);
        ds.for_each([&](float& dp, Spot at) {
            const RowFacts& row = facts[at.own_row];
            dp = row.p(s.own(at.own_row, at.own_column) * in.base2_scale()) * (dp - row.expected_dp);
        });
        multiply(dq_sums, ds, k, Mine::column());
    };
    q.fetch(sequence.by_query(in.q, tile.head).from(tile.place.first));
    dmixed.fetch(sequence.by_query(dout, tile.head).from(tile.place.first));
    pipeline(static_cast<int>(divide_up(sequence.visible(tile.place.first + block_rows - 1) - first_key, step_keys)),
             fetch, use);

    dq_sums.for_each([&](float& sum, Spot) { sum *= in.scale; });
    dq_sums.write(sequence.by_query(dq, tile.head).from(query, Mine::column()));
}

// Here the scores are transposed, with a row for each key. The queries of every head that shares this key head stream
// past, from the first that can see the tile to the last.
template <class T, int d>
__global__ void __launch_bounds__(tile_threads, 2)
    attention_backward_keys_kernel(Matrix<T> dk, Matrix<T> dv, Matrix<const T> dout, AllRowFacts rows,
                                   AttentionInputs<T> in) {
    using Mine = Shares<d>;
    constexpr int block_rows = Mine::block_rows;
    constexpr int step_queries = step_rows<T, d>;
    auto& tiles = shared_tiles<Tiles<T, d>>();
    auto& k = tiles.first;
    auto& v = tiles.second;
    const int key_head = static_cast<int>(blockIdx.x % in.key_heads);
    const GroupTile tile =
        find_group_tile(in.key_offsets, in.sequences, block_rows, static_cast<int>(blockIdx.x / in.key_heads));
    const Sequence sequence(in, tile.group);
    if (tile.first >= sequence.keys) return;
    const int key = tile.first + Mine::row();  // the warp's first

    const int start = sequence.first_to_see(tile.first);
    const int end = sequence.first_to_forget(tile.first + block_rows - 1);
    const int steps_per_head = static_cast<int>(divide_up(max(end - start, 0), step_queries));
    const auto head_at = [&](int step) { return key_head * in.sharing() + step / steps_per_head; };
    const auto query_at = [&](int step) { return start + step % steps_per_head * step_queries; };

    Sums<warp_rows, Mine::columns> dk_sums;
    Sums<warp_rows, Mine::columns> dv_sums;
    const auto fetch = [&](int step, int side) {
        tiles.streamed[side].first.fetch(sequence.by_query(in.q, head_at(step)).from(query_at(step)));
        tiles.streamed[side].second.fetch(sequence.by_query(dout, head_at(step)).from(query_at(step)));
    };
    const auto use = [&](int step, int side) {
        const auto& [q, dmixed] = tiles.streamed[side];
        const int query = query_at(step);
        if (sequence.hides_all(query, step_queries, key, warp_rows)) return;
        Sums<warp_rows, step_queries> p;   // at first s
        Sums<warp_rows, step_queries> ds;  // at first dp
        const SomeRowFacts ours = rows.from(sequence, head_at(step), query);
        RowFacts facts[p.own_columns];  // asked for now, to come while the matmuls run
#pragma unroll
        for (int c = 0; c < p.own_columns; c++) facts[c] = ours[p.column(c)];
        multiply<MatmulForm::a_bt>(p, k, q, Mine::row());
        multiply<MatmulForm::a_bt>(ds, v, dmixed, Mine::row());
        if (!sequence.shows_all(query, step_queries, key, warp_rows)) {
            p.for_each([&](float& score, Spot at) {
                if (sequence.hides(query + at.column, key + at.row)) score = -INFINITY;
            });
        }
        p.for_each([&](float& score, Spot at) {
            score = facts[at.own_column].p(score * in.base2_scale());
            float& dp = ds.own(at.own_row, at.own_column);
            dp = score * (dp - facts[at.own_column].expected_dp);
        });
        multiply(dv_sums, p, dmixed, Mine::column());
        multiply(dk_sums, ds, q, Mine::column());
    };
    k.fetch(sequence.by_key(in.k, key_head).from(tile.first));
    v.fetch(sequence.by_key(in.v, key_head).from(tile.first));
    pipeline(in.sharing() * steps_per_head, fetch, use);

    dk_sums.for_each([&](float& sum, Spot) { sum *= in.scale; });
    dk_sums.write(sequence.by_key(dk, key_head).from(key, Mine::column()));
    dv_sums.write(sequence.by_key(dv, key_head).from(key, Mine::column()));
}

}  // namespace

void AttentionBackward::cuda(Gpu& gpu) const {
    if (run_with_cudnn(gpu, *this)) return;
    const Tensor memory = gpu.scratch(DType::uint8, forward.lse.size(), sizeof(RowFacts));
    const AllRowFacts rows{reinterpret_cast<RowFacts*>(memory.address()), dq.rows()};
    with_vecs(forward.head_size(), reads(dout, forward.out), [&]<class T, int n>(Vecs<T, n>) {
        const int lanes = team_for(forward.head_size() / n);
        launch<attention_backward_facts_kernel<T, n>>(gpu, one_thread_each(forward.lse.size() * lanes), rows, dout,
                                                      forward.out, forward.lse, forward.head_size(), lanes);
    });
    with_padded_heads(forward, [&]<class T, int d>(PaddedHeads<T, d>) {
        const auto shape = [&](const Tensor& owned, int64_t heads) {
            return Shape{count_group_tiles(owned.rows(), forward.sequences.count(), Shares<d>::block_rows) * heads,
                         tile_threads, sizeof(Tiles<T, d>)};
        };
        const AttentionInputs<T> inputs(forward);
        launch<attention_backward_queries_kernel<T, d>>(gpu, shape(dq, forward.heads()), dq, dout, rows, inputs);
        launch<attention_backward_keys_kernel<T, d>>(gpu, shape(dk, forward.key_heads()), dk, dv, dout, rows, inputs);
    });
}

}  // namespace titanite
