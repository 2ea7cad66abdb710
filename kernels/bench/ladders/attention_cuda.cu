// Attention's forward pass on a GPU. For each head of each sequence:
//
//     s = q kᵀ / sqrt(d)        p = softmax(s)        out = p v        lse = log(sum(exp(s)))
//
// The first four rungs move the numbers ever nearer to the arithmetic. In all four a warp owns one query of one head:
// its lanes take different keys for the scores, and different columns for the output.
#include "kernels/bench/ladders/element.cuh"
#include "kernels/bench/ladders/rungs.h"
#include "kernels/cuda/attention.cuh"

namespace titanite::bench {
namespace {

using namespace cuda;

constexpr int warps = 8;  // in a block, and so its queries

template <class T>
struct Tensors {
    Matrix<T> out;
    Matrix<float> lse;
    AttentionInputs<T> in;
};

// This warp's query. Past the end of a sequence there is none, and it sees no keys.
template <class T>
struct Query {
    __device__ explicit Query(const Tensors<T>& all) : d(all.in.head_size), scale(all.in.scale) {
        const QueryTile tile(all.in, warps);
        const Sequence sequence(all.in, tile.place.group);
        const int index = tile.place.first + warp();
        visible = index < sequence.queries ? sequence.visible(index) : 0;
        block_visible = tile.place.first < sequence.queries ? sequence.visible(tile.place.first + warps - 1) : 0;
        number = static_cast<int64_t>(sequence.first_query + index) * all.in.heads + tile.head;
        q = sequence.by_query(all.in.q, tile.head).at(index, 0);
        k = sequence.by_key(all.in.k, tile.head / all.in.sharing());
        v = sequence.by_key(all.in.v, tile.head / all.in.sharing());
        out = sequence.by_query(all.out, tile.head).at(index, 0);
        lse = all.lse[sequence.first_query + index] + tile.head;
    }

    __device__ float score(const T* key) const {
        float sum = 0;
        for (int c = 0; c < d; c++) sum += get(q + c) * get(key + c);
        return sum * scale;
    }

    int d;
    float scale;
    int visible;        // how many keys it sees
    int block_visible;  // and the block's last query
    int64_t number;     // among all queries of all heads
    const T* q;
    Window<const T> k, v;
    T* out;
    float* lse;
};

// --- The three formulas, on a query's row of scores

template <class T>
__device__ void find_scores(const Query<T>& query, float* s) {
    for (int key = lane(); key < query.visible; key += warp_size) s[key] = query.score(query.k.at(key, 0));
}

// The largest score is subtracted from all of them, so that exp cannot overflow.
template <class T>
__device__ void take_softmax(const Query<T>& query, float* s) {
    float top = -INFINITY;
    for (int key = lane(); key < query.visible; key += warp_size) top = fmaxf(top, s[key]);
    top = warp_reduce<Max>(top);
    float total = 0;
    for (int key = lane(); key < query.visible; key += warp_size) total += s[key] = fast_exp(s[key] - top);
    total = warp_reduce(total);
    for (int key = lane(); key < query.visible; key += warp_size) s[key] /= total;
    if (lane() == 0) *query.lse = top + logf(total);
}

template <class T>
__device__ void mix_values(const Query<T>& query, const float* p) {
    for (int c = lane(); c < query.d; c += warp_size) {
        float sum = 0;
        for (int key = 0; key < query.visible; key++) sum += p[key] * get(query.v.at(key, c));
        put(query.out + c, sum);
    }
}

// 1. stored. A kernel for each formula, as separate PyTorch calls would be. All scores lie in global memory between
// them, which is 1 GiB for four sequences of 2,048 tokens with 16 heads.
template <class T, int formula>
__global__ void stored_scores_kernel(Tensors<T> all, Matrix<float> scores) {
    const Query<T> query(all);
    if (query.visible == 0) return;
    if constexpr (formula == 1) find_scores(query, scores[query.number]);
    if constexpr (formula == 2) take_softmax(query, scores[query.number]);
    if constexpr (formula == 3) mix_values(query, scores[query.number]);
}

// 2. fused. One kernel, with the warp's row of scores in shared memory. There is little of that: the longer the
// sequence, the fewer blocks run at once, and at a few thousand tokens not even one fits.
template <class T>
__global__ void fused_scores_kernel(Tensors<T> all, int longest) {
    const Query<T> query(all);
    if (query.visible == 0) return;
    float* s = static_cast<float*>(dynamic_shared()) + warp() * longest;
    find_scores(query, s);
    take_softmax(query, s);
    __syncwarp();  // so far a lane has touched only its own scores
    mix_values(query, s);
}

// One query's softmax, taken as its keys go by. It weighs them by exp(score - top), where top is the largest score so
// far. When that rises, all that has been summed is too large by one factor, and is shrunk to match.
struct OnlineSoftmax {
    static constexpr int own_columns = widest_head / warp_size;

    // Takes in the first 32 keys of the windows, a lane each, or as many as are visible.
    template <class T>
    __device__ void add(const Query<T>& query, const Window<const T>& k, const Window<const T>& v, int visible) {
        const float score = lane() < visible ? query.score(k.at(lane(), 0)) : -INFINITY;
        const float new_top = fmaxf(top, warp_reduce<Max>(score));
        const float weight = fast_exp(score - new_top);
        const float shrink = fast_exp(top - new_top);
        top = new_top;
        total = total * shrink + warp_reduce(weight);
        for (float& sum : mixed) sum *= shrink;
        for (int key = 0; key < min(visible, warp_size); key++) {
            const float p = __shfl_sync(all_lanes, weight, key);
#pragma unroll
            for (int i = 0; i < own_columns; i++) {
                if (column(i) < query.d) mixed[i] += p * get(v.at(key, column(i)));
            }
        }
    }

    template <class T>
    __device__ void finish(const Query<T>& query) const {
        if (query.visible == 0) return;
#pragma unroll
        for (int i = 0; i < own_columns; i++) {
            if (column(i) < query.d) put(query.out + column(i), mixed[i] / total);
        }
        if (lane() == 0) *query.lse = top + logf(total);
    }

    __device__ static int column(int own) { return own * warp_size + lane(); }

    float top = -INFINITY;
    float total = 0;
    float mixed[own_columns] = {};
};

// 3. online. With that softmax a score lives only in a register, so a sequence can have any length. But every warp
// reads all of k and v from global memory, and k with its lanes a row apart, so that the loads do not coalesce.
template <class T>
__global__ void online_softmax_kernel(Tensors<T> all) {
    const Query<T> query(all);
    OnlineSoftmax softmax;
    for (int key = 0; key < query.visible; key += warp_size)
        softmax.add(query, query.k.from(key), query.v.from(key), query.visible - key);
    softmax.finish(query);
}

// Shared memory has 32 banks, each a word wide. With a spare word in each row, 32 rows start in 32 different banks.
template <class T>
struct KeyTiles {
    static constexpr int stride = widest_head + 4 / sizeof(T);
    T k[warp_size * stride];
    T v[warp_size * stride];
};

// 4. tiles. The block copies 32 keys to shared memory, with coalesced loads, and all its queries use them. This is
// flash attention. But each multiply-add still needs a load or two, and a multiprocessor can do far fewer of those.
template <class T>
__global__ void shared_keys_kernel(Tensors<T> all) {
    constexpr int stride = KeyTiles<T>::stride;
    auto& tiles = shared_tiles<KeyTiles<T>>();
    const Query<T> query(all);
    const Window<const T> k{tiles.k, stride, warp_size, query.d}, v{tiles.v, stride, warp_size, query.d};
    OnlineSoftmax softmax;
    for (int key = 0; key < query.block_visible; key += warp_size) {
        __syncthreads();  // no warp still reads the last tiles
        for (int row = warp(); row < min(query.block_visible - key, warp_size); row += warps) {
            for (int c = lane(); c < query.d; c += warp_size) {
                tiles.k[row * stride + c] = *query.k.at(key + row, c);
                tiles.v[row * stride + c] = *query.v.at(key + row, c);
            }
        }
        __syncthreads();  // these are whole
        if (key < query.visible) softmax.add(query, k, v, query.visible - key);
    }
    softmax.finish(query);
}

// Narrower heads are padded with zeros.
template <class T>
struct MatmulTiles {
    static constexpr int warp_rows = 16, block_rows = 4 * warp_rows, keys = 32;
    Tile<T, block_rows, widest_head> q;
    Tile<T, keys, widest_head> k, v;
};

// 5. mma. A warp owns 16 queries, so its scores and its output are matmuls (see warp_matmul.cuh). Each number
// loaded serves many multiply-adds, and in bf16 the tensor cores do them. But they wait while each tile is fetched.
template <class T>
__global__ void __launch_bounds__(tile_threads, 2) warp_matmuls_kernel(Tensors<T> all) {
    using Tiles = MatmulTiles<T>;
    auto& tiles = shared_tiles<Tiles>();
    const QueryTile tile(all.in, Tiles::block_rows);
    const Sequence sequence(all.in, tile.place.group);
    if (tile.place.first >= sequence.queries) return;
    const int query = tile.place.first + warp() * Tiles::warp_rows;  // the warp's first

    // A lane has a part of two rows, and shares each with three other lanes.
    Sums<Tiles::warp_rows, widest_head> mixed;
    float top[2] = {-INFINITY, -INFINITY};
    float total[2] = {};
    tiles.q.fetch(sequence.by_query(all.in.q, tile.head).from(tile.place.first));
    for (int key = 0; key < sequence.visible(tile.place.first + Tiles::block_rows - 1); key += Tiles::keys) {
        __syncthreads();
        tiles.k.fetch(sequence.by_key(all.in.k, tile.head / all.in.sharing()).from(key));
        tiles.v.fetch(sequence.by_key(all.in.v, tile.head / all.in.sharing()).from(key));
        commit_copies();
        wait_copies<0>();
        __syncthreads();

        Sums<Tiles::warp_rows, Tiles::keys> p;
        multiply<MatmulForm::a_bt>(p, tiles.q, tiles.k, warp() * Tiles::warp_rows);
        p.for_each([&](float& score, Spot) { score *= all.in.scale; });
        sequence.mask(p, query, key);

        float new_top[2] = {top[0], top[1]};
        float shrink[2];
        p.for_each([&](float score, Spot at) { new_top[at.own_row] = fmaxf(new_top[at.own_row], score); });
        for (int r = 0; r < 2; r++) {
            new_top[r] = warp_reduce<Max>(new_top[r], p.lanes_in_row);
            shrink[r] = fast_exp(top[r] - new_top[r]);
            top[r] = new_top[r];
            total[r] *= shrink[r];
        }
        p.for_each([&](float& score, Spot at) { total[at.own_row] += score = fast_exp(score - top[at.own_row]); });
        mixed.for_each([&](float& sum, Spot at) { sum *= shrink[at.own_row]; });
        multiply(mixed, p, tiles.v);
    }

    for (int r = 0; r < 2; r++) {
        total[r] = warp_reduce(total[r], mixed.lanes_in_row);
        const int row = query + mixed.row(r);
        if (mixed.column(0) == 0 && row < sequence.queries)
            all.lse[sequence.first_query + row][tile.head] = top[r] + logf(total[r]);
    }
    mixed.for_each([&](float& sum, Spot at) { sum /= total[at.own_row]; });
    mixed.write(sequence.by_query(all.out, tile.head).from(query));
}

// 6. product, in kernels/cuda/attention_forward.cu. It has two sets of tiles, and fetches into one while it works on
// the other. It also shrinks its sums only when the top has risen far, and in bf16 gives a warp 32 queries.

// Calls body(tensors, blocks), where a block has so many queries.
template <class Body>
void with_tensors(const AttentionForward& op, int queries, const Body& body) {
    with_float_type(op.q.dtype(), [&]<class T>(T) {
        body(Tensors<T>{op.out, op.lse, AttentionInputs<T>(op)},
             count_group_tiles(op.q.rows(), op.sequences.count(), queries) * op.heads());
    });
}

int64_t bytes_of_scores(const AttentionForward& op) { return op.lse.bytes() * op.sequences.longest; }

void run_stored(Gpu& gpu, const AttentionForward& op) {
    const Tensor scores = gpu.scratch(DType::fp32, op.lse.size(), op.sequences.longest);
    with_tensors(op, warps, [&]<class T>(const Tensors<T>& all, int64_t blocks) {
        launch<stored_scores_kernel<T, 1>>(gpu, {blocks, warps * warp_size}, all, scores);
        launch<stored_scores_kernel<T, 2>>(gpu, {blocks, warps * warp_size}, all, scores);
        launch<stored_scores_kernel<T, 3>>(gpu, {blocks, warps * warp_size}, all, scores);
    });
}

void run_fused(Gpu& gpu, const AttentionForward& op) {
    const auto longest = static_cast<int>(op.sequences.longest);
    with_tensors(op, warps, [&]<class T>(const Tensors<T>& all, int64_t blocks) {
        launch<fused_scores_kernel<T>>(gpu, {blocks, warps * warp_size, warps * longest * size_of(DType::fp32)}, all,
                                       longest);
    });
}

void run_online(Gpu& gpu, const AttentionForward& op) {
    with_tensors(op, warps, [&]<class T>(const Tensors<T>& all, int64_t blocks) {
        launch<online_softmax_kernel<T>>(gpu, {blocks, warps * warp_size}, all);
    });
}

void run_tiles(Gpu& gpu, const AttentionForward& op) {
    with_tensors(op, warps, [&]<class T>(const Tensors<T>& all, int64_t blocks) {
        launch<shared_keys_kernel<T>>(gpu, {blocks, warps * warp_size, sizeof(KeyTiles<T>)}, all);
    });
}

void run_mma(Gpu& gpu, const AttentionForward& op) {
    with_tensors(op, MatmulTiles<float>::block_rows, [&]<class T>(const Tensors<T>& all, int64_t blocks) {
        launch<warp_matmuls_kernel<T>>(gpu, {blocks, tile_threads, sizeof(MatmulTiles<T>)}, all);
    });
}

}  // namespace

Rungs<AttentionForward> attention_cuda_rungs() {
    return {{.name = "stored",
             .idea = "three kernels, with all scores in global memory",
             .cuda = run_stored,
             .gpu_scratch_bytes = bytes_of_scores},
            {.name = "fused", .idea = "one kernel, with a row of scores in shared memory", .cuda = run_fused},
            {.name = "online", .idea = "the softmax is taken as the keys go by", .cuda = run_online},
            {.name = "tiles", .idea = "a block's queries share a tile of keys", .cuda = run_tiles},
            {.name = "mma", .idea = "matmuls, on the tensor cores in bf16", .cuda = run_mma},
            {.name = "product", .idea = "the next tile is fetched during the work on this one"}};
}

}  // namespace titanite::bench
