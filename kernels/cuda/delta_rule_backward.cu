// The delta rule's backward pass. W and P are made again, and then four kernels follow: U and the part of dU that needs
// no dS; the scan from the last chunk to the first, which makes dV and each chunk's dS'; M and G; and dQ, dK and the
// gates' gradients. delta_rule.cuh says what their blocks own. Every sum has one owner, so runs repeat bit for bit.
#include "kernels/cuda/delta_rule.cuh"

namespace titanite {
namespace {

using namespace cuda;

template <class T>
struct Gradients {
    Matrix<T> dq, dk, dv;
    Matrix<float> dgates;
    Matrix<const T> dout, states;
    Matrix<T> u, dstates;  // in scratch
};

template <class T>
struct ChunkTiles {
    MatmulTiles<T> matmuls;
    Decays decays;
    float dc[delta_chunk];
    float into_state[delta_chunk];
    float through_state[tile_threads / warp_size];
};

// U = W (V - e K S), and dV = Pᵀ dout for the scan to finish.
template <class T>
__global__ void __launch_bounds__(tile_threads, 3) delta_redo_kernel(Gradients<T> all, RuleInputs<T> in) {
    auto& tiles = shared_tiles<ChunkTiles<T>>();
    const auto block = static_cast<int>(blockIdx.x);
    const auto chunk = HeadChunk<T>::in_slot(in, block / in.heads, block % in.heads);
    if (chunk.count == 0) return;
    tiles.decays.fill(chunk);
    for (int column = 0; column < in.value_size; column += result_columns) {
        const Window<T> u = chunk.values(all.u).from(0, column);
        const Window<const T> v = chunk.values(in.v).from(first_row(), column);
        ChunkSums error, correction, du;
        tiles.matmuls.template add<MatmulForm::a_b>(error, chunk.keys(in.k), chunk.state(all.states).from(0, column),
                                                    in.key_size);
        error.for_each([&](float& sum, Spot at) {
            sum = element(v, at.row, at.column) - tiles.decays.e[first_row() + at.row] * sum;
        });
        error.write(u.from(first_row()));
        tiles.matmuls.template add<MatmulForm::a_b>(correction, chunk.square(in.w), u, chunk.count);
        correction.write(u.from(first_row()));
        tiles.matmuls.template add<MatmulForm::at_b>(du, chunk.square(in.p), chunk.values(all.dout).from(0, column),
                                                     chunk.count);
        du.write(chunk.values(all.dv).from(first_row(), column));
    }
}

template <class T, int d>
struct BackScanTiles {
    struct Side {
        Tile<T, delta_chunk, d> q, k;
        Tile<T, delta_chunk, delta_chunk> w;
        Decays decays;
    };

    Side sides[scan_sides<T>];
};

// dVᵀ = (doutᵀ P + dS'ᵀ Kᵀ f) W        dSᵀ = e[last] dS'ᵀ + (doutᵀ e) Q - (dVᵀ e) K
template <class T, int d>
__global__ void __launch_bounds__(tile_threads, 1) delta_back_scan_kernel(Gradients<T> all, RuleInputs<T> in) {
    auto& tiles = shared_tiles<BackScanTiles<T, d>>();
    const Scan<T> scan(in);
    Sums<16, d> dstate;
    const auto fetch = [&](int step, int side) {
        const HeadChunk<T> chunk = scan.chunk(scan.chunks() - 1 - step);
        tiles.sides[side].q.fetch(chunk.keys(in.q));
        tiles.sides[side].k.fetch(chunk.keys(in.k));
        tiles.sides[side].w.fetch(to_read(chunk.square(in.w)));
        tiles.sides[side].decays.fill(chunk);
    };
    const auto use = [&](int step, int side) {
        if (!scan.has_columns()) return;
        const auto& own = tiles.sides[side];
        const HeadChunk<T> chunk = scan.chunk(scan.chunks() - 1 - step);
        const Window<T> dv_here = chunk.values(all.dv).from(0, scan.column);
        TokenSums du, read, dv, dout;
        read_transposed(du, dv_here);  // asked for now, to come during the matmul
        write_transposed(chunk.state(all.dstates).from(0, scan.column), dstate);
        multiply<MatmulForm::a_bt>(read, dstate, own.k);
        du.for_each([&](float& sum, Spot at) { sum += own.decays.f[at.column] * read.own(at.own_row, at.own_column); });
        read_transposed(dout, chunk.values(all.dout).from(0, scan.column));
        multiply(dv, du, own.w);
        write_transposed(dv_here, dv);

        dstate.for_each([&](float& sum, Spot) { sum *= own.decays.kept(); });
        dv.for_each([&](float& sum, Spot at) { sum *= -own.decays.e[at.column]; });
        multiply(dstate, dv, own.k);
        dout.for_each([&](float& sum, Spot at) { sum *= in.scale * own.decays.e[at.column]; });
        multiply(dstate, dout, own.q);
    };
    scan_steps<T>(scan.chunks(), fetch, use);
}

// M takes the place of P, and G that of W. A token's pair with itself adds as much to its dc as it takes, and its
// rounding would swamp the sum of a head that fades fast. So M's diagonal is kept apart, beside c.
template <class T>
__global__ void __launch_bounds__(tile_threads, 3) delta_pairs_kernel(Gradients<T> all, RuleInputs<T> in) {
    auto& tiles = shared_tiles<ChunkTiles<T>>();
    const auto block = static_cast<int>(blockIdx.x);
    const auto chunk = HeadChunk<T>::in_slot(in, block / in.heads, block % in.heads);
    if (chunk.count == 0) return;
    tiles.decays.fill(chunk);
    const auto below_diagonal = [&](ChunkSums& sums, float factor) {
        sums.for_each([&](float& sum, Spot at) {
            const int row = first_row() + at.row;
            sum *= row == at.column ? 0 : factor * tiles.decays.between(row, at.column);
        });
    };
    ChunkSums m, g;
    tiles.matmuls.template add<MatmulForm::a_bt>(m, chunk.values(all.dout), chunk.values(all.u), in.value_size);
    m.for_each([&](float sum, Spot at) {
        if (first_row() + at.row == at.column && at.column < chunk.count)
            in.c[chunk.first + at.column][in.heads + chunk.head] = in.scale * sum;
    });
    below_diagonal(m, in.scale);
    m.write(chunk.square(in.p).from(first_row()));
    tiles.matmuls.template add<MatmulForm::a_bt>(g, chunk.values(all.dv), chunk.values(all.u), in.value_size);
    below_diagonal(g, -1);
    g.write(chunk.square(in.w).from(first_row()));
}

// A number for each of a lane's two rows.
struct RowDots {
    // Of the sums with the same part of a matrix.
    template <class T>
    __device__ __forceinline__ RowDots(ChunkSums& sums, const Window<const T>& with) {
        sums.for_each(
            [&](float sum, Spot at) { dots[at.own_row] += sum * element(with, first_row() + at.row, at.column); });
        for (float& dot : dots) dot = warp_reduce(dot, ChunkSums::lanes_in_row);
    }

    __device__ float operator[](int r) const { return dots[r]; }

    float dots[ChunkSums::own_rows] = {};
};

__device__ __forceinline__ void add_sums(ChunkSums& total, ChunkSums& term) {
    total.for_each([&](float& sum, Spot at) { sum += term.own(at.own_row, at.own_column); });
}

// The sum of a * b over one row, by a team of lanes.
template <class A, class B>
__device__ float row_dot(const Window<A>& a, const Window<B>& b, int row, int lanes) {
    float sum = 0;
#pragma unroll 4
    for (int column = lane() % lanes; column < a.columns; column += lanes)
        sum += element(a, row, column) * element(b, row, column);
    return sum;
}

// For 64 columns of the keys, from `column` on, adds one value head's part to dq and dk. Their dots with Q and K are
// those columns' part of the gates' gradients.
template <class T>
__device__ __forceinline__ void add_head(ChunkSums& dq, ChunkSums& dk, ChunkTiles<T>& tiles, const HeadChunk<T>& chunk,
                                         const Gradients<T>& all, int column) {
    const RuleInputs<T>& in = chunk.in;
    const Window<const T> q = chunk.keys(in.q).from(0, column), k = chunk.keys(in.k).from(0, column);
    const Window<const T> state = chunk.state(all.states).from(column);
    const Window<T> dstate = chunk.state(all.dstates).from(column), m = chunk.square(in.p), g = chunk.square(in.w);
    MatmulTiles<T>& matmuls = tiles.matmuls;
    __syncthreads();  // the head before has ended
    tiles.decays.fill(chunk);

    ChunkSums sums;
    matmuls.template add<MatmulForm::a_bt>(sums, chunk.values(all.dout), state, in.value_size);
    scale_rows(sums, tiles.decays.e, in.scale);
    matmuls.template add<MatmulForm::a_b>(sums, m, k, chunk.count);
    const RowDots by_query(sums, q);
    add_sums(dq, sums);

    sums = {};
    matmuls.template add<MatmulForm::a_bt>(sums, chunk.values(all.dv), state, in.value_size);
    scale_rows(sums, tiles.decays.e, -1);
    matmuls.template add<MatmulForm::a_b>(sums, g, k, chunk.count);
    const RowDots by_key(sums, k);
    add_sums(dk, sums);

    sums = {};
    matmuls.template add<MatmulForm::a_bt>(sums, chunk.values(all.u), dstate, in.value_size);
    scale_rows(sums, tiles.decays.f);
    const RowDots into_state(sums, k);
    add_sums(dk, sums);

    sums = {};
    matmuls.template add<MatmulForm::at_b>(sums, m, q, chunk.count);
    matmuls.template add<MatmulForm::at_b>(sums, g, k, chunk.count);
    const RowDots written(sums, k);
    add_sums(dk, sums);

    float diagonal[ChunkSums::own_rows];
#pragma unroll
    for (int r = 0; r < ChunkSums::own_rows; r++) {
        const int row = first_row() + ChunkSums::row(r), lanes = ChunkSums::lanes_in_row;
        const float by_value =
            column == 0 ? warp_reduce(row_dot(chunk.values(all.dv), chunk.values(in.v), row, lanes), lanes) : 0;
        diagonal[r] = row < chunk.count ? in.c[chunk.first + row][in.heads + chunk.head] : 0;
        if (ChunkSums::column(0) != 0 || row >= chunk.count) continue;
        tiles.dc[row] = by_query[r] + by_key[r] - written[r];
        tiles.into_state[row] = into_state[r];
        float& dlog_beta = all.dgates[chunk.first + row][in.heads + chunk.head];
        dlog_beta = (column == 0 ? by_value : dlog_beta) + by_key[r];
    }
    dq.for_each(
        [&](float& sum, Spot at) { sum += diagonal[at.own_row] * element(k, first_row() + at.row, at.column); });
    dk.for_each(
        [&](float& sum, Spot at) { sum += diagonal[at.own_row] * element(q, first_row() + at.row, at.column); });

    // sum(dS' * S') is the part through the state, and all of `into_state`. So g[i] gets those of the latter before i.
    float through = 0;
    for (int row = first_row(); row < min(first_row() + 16, state.rows); row++)
        through += row_dot(dstate, state, row, warp_size);
    through = warp_reduce(through);
    if (lane() == 0) tiles.through_state[warp()] = through * tiles.decays.kept();
    __syncthreads();
    const auto me = static_cast<int>(threadIdx.x);
    if (me >= chunk.count) return;
    float& dg = all.dgates[chunk.first + me][chunk.head];
    float sum = column == 0 ? 0 : dg;
    for (const float part : tiles.through_state) sum += part;
    for (int i = 0; i < chunk.count; i++) sum += i < me ? tiles.into_state[i] : tiles.dc[i];
    dg = sum;
}

// Here a block owns a chunk of one key head, with all its value heads.
template <class T>
__global__ void __launch_bounds__(tile_threads, 2) delta_keys_kernel(Gradients<T> all, RuleInputs<T> in) {
    auto& tiles = shared_tiles<ChunkTiles<T>>();
    const int block = static_cast<int>(blockIdx.x), key_heads = in.heads / in.sharing;
    const auto chunk = HeadChunk<T>::in_slot(in, block / key_heads, block % key_heads * in.sharing);
    if (chunk.count == 0) return;
    for (int column = 0; column < in.key_size; column += result_columns) {
        ChunkSums dq, dk;
        for (int head = chunk.head; head < chunk.head + in.sharing; head++)
            add_head(dq, dk, tiles, HeadChunk<T>{in, chunk.slot, head, chunk.first, chunk.count}, all, column);
        dq.write(chunk.keys(all.dq).from(first_row(), column));
        dk.write(chunk.keys(all.dk).from(first_row(), column));
    }
}

}  // namespace

void DeltaRuleBackward::cuda(Gpu& gpu) const {
    const ChunkMatrices matrices(gpu, in);
    const Tensor u = gpu.scratch(dv.dtype(), dv.rows(), dv.columns());
    const Tensor dstates = gpu.scratch(states.dtype(), states.rows(), states.columns());
    prepare_chunks(gpu, in, matrices);
    with_padded_keys(in, [&]<class T, int d>(PaddedKeys<T, d>, int64_t scan_blocks) {
        const RuleInputs<T> inputs(in, matrices);
        const Gradients<T> all{dq, dk, dv, dgates, dout, states, u, dstates};
        const auto for_each_chunk = [&](int64_t heads) {
            return Shape{in.chunk_slots() * heads, tile_threads, sizeof(ChunkTiles<T>)};
        };
        launch<delta_redo_kernel<T>>(gpu, for_each_chunk(in.value_heads()), all, inputs);
        launch<delta_back_scan_kernel<T, d>>(gpu, {scan_blocks, tile_threads, sizeof(BackScanTiles<T, d>)}, all,
                                             inputs);
        launch<delta_pairs_kernel<T>>(gpu, for_each_chunk(in.value_heads()), all, inputs);
        launch<delta_keys_kernel<T>>(gpu, for_each_chunk(in.key_heads), all, inputs);
    });
}

}  // namespace titanite
