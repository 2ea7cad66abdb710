// Flash attention's forward pass. A block owns a tile of queries, and each warp some of its rows. The tensor cores are
// the limit, and next the exponentials.
//
// The softmax is taken as the keys go by. Each row keeps a score near its largest so far (top), its sum of
// 2^(score - top), and the values weighted likewise. When the top rises, both sums are scaled down to match. Any top
// gives the same result so long as nothing overflows, so it is left behind until a score passes it by a margin.
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/cudnn_attention.h"

namespace titanite {
namespace {

using namespace cuda;

constexpr float margin = 8;

template <class T, int d>
struct Tiles {
    static constexpr int warp_rows = d > 128 ? 16 : 64 / sizeof(T);
    static constexpr int block_rows = 4 * warp_rows;

    Tile<T, block_rows, d> q;
    Tile<T, step_rows<T, d>, d> k[2];
    Tile<T, step_rows<T, d>, d> v[2];
};

template <class T, int d>
__global__ void __launch_bounds__(tile_threads, 2)
    attention_forward_kernel(Matrix<T> out, Matrix<float> lse, AttentionInputs<T> in) {
    constexpr int warp_rows = Tiles<T, d>::warp_rows;
    constexpr int block_rows = Tiles<T, d>::block_rows;
    constexpr int step_keys = step_rows<T, d>;
    auto& tiles = shared_tiles<Tiles<T, d>>();
    const QueryTile tile(in, block_rows);
    const Sequence sequence(in, tile.place.group);
    if (tile.place.first >= sequence.queries) return;
    const int query = tile.place.first + warp() * warp_rows;  // the warp's first
    const int first_key = sequence.forgotten(tile.place.first);
    const int key_head = tile.head / in.sharing();

    Sums<warp_rows, d> mixed;
    constexpr int own_rows = mixed.own_rows;
    float top[own_rows];
    float total[own_rows] = {};               // of this lane's columns only, until the end
    for (float& value : top) value = -1e30F;  // finite, since a window can hide all of a first step

    const auto fetch = [&](int step, int side) {
        tiles.k[side].fetch(sequence.by_key(in.k, key_head).from(first_key + step * step_keys));
        tiles.v[side].fetch(sequence.by_key(in.v, key_head).from(first_key + step * step_keys));
    };
    const auto use = [&](int step, int side) {
        const int key = first_key + step * step_keys;
        if (query >= sequence.queries || sequence.hides_all(query, warp_rows, key, step_keys)) return;
        Sums<warp_rows, step_keys> p;
        multiply<MatmulForm::a_bt>(p, tiles.q, tiles.k[side], warp() * warp_rows);
        sequence.mask(p, query, key);

#pragma unroll
        for (int r = 0; r < own_rows; r++) {
            float largest = -INFINITY;
#pragma unroll
            for (int c = 0; c < p.own_columns; c++) largest = fmaxf(largest, p.own(r, c));
            largest = warp_reduce<Max>(largest, p.lanes_in_row) * in.base2_scale();
            if (largest <= top[r] + margin) continue;
            const float shrink = fast_exp2(top[r] - largest);
            top[r] = largest;
            total[r] *= shrink;
#pragma unroll
            for (int c = 0; c < mixed.own_columns; c++) mixed.own(r, c) *= shrink;
        }
        p.for_each([&](float& score, Spot at) {
            score = fast_exp2(score * in.base2_scale() - top[at.own_row]);
            total[at.own_row] += score;
        });
        multiply(mixed, p, tiles.v[side]);
    };
    tiles.q.fetch(sequence.by_query(in.q, tile.head).from(tile.place.first));
    pipeline(static_cast<int>(divide_up(sequence.visible(tile.place.first + block_rows - 1) - first_key, step_keys)),
             fetch, use);

    float inverse[own_rows];
#pragma unroll
    for (int r = 0; r < own_rows; r++) {
        const float sum = warp_reduce(total[r], mixed.lanes_in_row);
        inverse[r] = 1 / sum;
        const int row = query + mixed.row(r);
        if (mixed.column(0) == 0 && row < sequence.queries)
            lse[sequence.first_query + row][tile.head] = top[r] / log2_e + logf(sum);
    }
    mixed.for_each([&](float& sum, Spot at) { sum *= inverse[at.own_row]; });
    mixed.write(sequence.by_query(out, tile.head).from(query));
}

}  // namespace

void AttentionForward::cuda(Gpu& gpu) const {
    if (run_with_cudnn(gpu, *this)) return;
    with_padded_heads(*this, [&]<class T, int d>(PaddedHeads<T, d>) {
        const int64_t tiles = count_group_tiles(q.rows(), sequences.count(), Tiles<T, d>::block_rows);
        launch<attention_forward_kernel<T, d>>(gpu, {tiles * heads(), tile_threads, sizeof(Tiles<T, d>)}, out, lse,
                                               AttentionInputs<T>(*this));
    });
}

}  // namespace titanite
