// The delta rule's forward pass, in three kernels: each chunk's W and P, then the scan that makes U and the states,
// then each chunk's result. delta_rule.cuh says what their blocks own.
#include "kernels/cuda/delta_rule.cuh"

namespace titanite {
namespace {

using namespace cuda;

template <class T>
struct PrepareTiles {
    // The spare column puts the elements of a column in different banks.
    struct Triangles {
        float lower[delta_chunk][delta_chunk + 1];
        float inverse[delta_chunk][delta_chunk + 1];
    };

    union {
        MatmulTiles<T> matmuls;
        Triangles triangles;
    };
    Decays decays;
    float g[delta_chunk];
    float beta[delta_chunk];
};

template <class T>
__global__ void __launch_bounds__(tile_threads, 3) delta_prepare_kernel(RuleInputs<T> in, Matrix<const float> gates) {
    auto& tiles = shared_tiles<PrepareTiles<T>>();
    const auto block = static_cast<int>(blockIdx.x), me = static_cast<int>(threadIdx.x);
    const auto chunk = HeadChunk<T>::in_slot(in, block / in.heads, block % in.heads);
    if (chunk.count == 0) return;

    if (me < delta_chunk) {
        tiles.g[me] = me < chunk.count ? gates[chunk.first + me][chunk.head] : 0;
        tiles.beta[me] = me < chunk.count ? expf(gates[chunk.first + me][in.heads + chunk.head]) : 0;
    }
    __syncthreads();
    if (me < delta_chunk) {
        double sum = 0;  // differences of c are what counts, so each is rounded only once
        for (int i = 0; i <= me; i++) sum += tiles.g[i];
        tiles.decays.c[me] = static_cast<float>(sum);
        if (me < chunk.count) in.c[chunk.first + me][chunk.head] = static_cast<float>(sum);
    }

    ChunkSums p, kk;
    tiles.matmuls.template add<MatmulForm::a_bt>(p, chunk.keys(in.q), chunk.keys(in.k), in.key_size);
    p.for_each([&](float& sum, Spot at) { sum *= in.scale * tiles.decays.between(first_row() + at.row, at.column); });
    p.write(chunk.square(in.p).from(first_row()));
    tiles.matmuls.template add<MatmulForm::a_bt>(kk, chunk.keys(in.k), chunk.keys(in.k), in.key_size);

    // D only scales row i by exp(c[i]) and column j by exp(-c[j]), so it can as well come after the inverting.
    auto& lower = tiles.triangles.lower;
    auto& inverse = tiles.triangles.inverse;
    __syncthreads();  // these take the place of the matmuls' tiles
    kk.for_each(
        [&](float sum, Spot at) { lower[first_row() + at.row][at.column] = sum * tiles.beta[first_row() + at.row]; });
    __syncthreads();

    // Forward substitution. A thread owns a column of the inverse, and needs no other.
    if (me >= delta_chunk) return;
    const int top = warp() * warp_size;  // above this, all the warp's columns are 0
    for (int i = 0; i < chunk.count; i++) {
        float x = i == me ? 1 : 0;
#pragma unroll 8
        for (int j = top; j < i; j++) x -= lower[i][j] * inverse[j][me];
        inverse[i][me] = x;
        store(chunk.square(in.w).at(i, me), Vec<1>{{x * tiles.decays.between(i, me) * tiles.beta[me]}});
    }
}

template <class T, int d>
struct ScanTiles {
    struct Side {
        Tile<T, delta_chunk, d> k;
        Tile<T, delta_chunk, delta_chunk> w;
        Decays decays;
    };

    Side sides[scan_sides<T>];
};

// Uᵀ = (Vᵀ - Sᵀ Kᵀ e) Wᵀ        S'ᵀ = e[last] Sᵀ + (Uᵀ f) K
template <class T, int d>
__global__ void __launch_bounds__(tile_threads, 1)
    delta_scan_kernel(Matrix<T> u, Matrix<T> states, Matrix<float> carried, RuleInputs<T> in) {
    auto& tiles = shared_tiles<ScanTiles<T, d>>();
    const Scan<T> scan(in);
    const auto ends = [&] { return HeadChunk<T>{in, scan.sequence, scan.head}.state(carried).from(0, scan.column); };
    Sums<16, d> state;
    if (carried) read_transposed(state, ends());

    const auto fetch = [&](int step, int side) {
        const HeadChunk<T> chunk = scan.chunk(step);
        tiles.sides[side].k.fetch(chunk.keys(in.k));
        tiles.sides[side].w.fetch(to_read(chunk.square(in.w)));
        tiles.sides[side].decays.fill(chunk);
    };
    const auto use = [&](int step, int side) {
        if (!scan.has_columns()) return;
        const auto& own = tiles.sides[side];
        const HeadChunk<T> chunk = scan.chunk(step);
        TokenSums error, read, correction;
        read_transposed(error, chunk.values(in.v).from(0, scan.column));  // asked for now, to come during the matmul
        write_transposed(chunk.state(states).from(0, scan.column), state);
        multiply<MatmulForm::a_bt>(read, state, own.k);
        error.for_each([&](float& v, Spot at) { v -= own.decays.e[at.column] * read.own(at.own_row, at.own_column); });
        multiply<MatmulForm::a_bt>(correction, error, own.w);
        write_transposed(chunk.values(u).from(0, scan.column), correction);

        correction.for_each([&](float& sum, Spot at) { sum *= own.decays.f[at.column]; });
        state.for_each([&](float& sum, Spot) { sum *= own.decays.kept(); });
        multiply(state, correction, own.k);
    };
    scan_steps<T>(scan.chunks(), fetch, use);
    if (carried) write_transposed(ends(), state);
}

template <class T>
struct OutputTiles {
    MatmulTiles<T> matmuls;
    Decays decays;
};

// out = e Q S + P U. The scan has left U in out, and a block reads only the part that it then writes.
template <class T>
__global__ void __launch_bounds__(tile_threads, 3)
    delta_output_kernel(Matrix<T> out, Matrix<const T> states, RuleInputs<T> in) {
    auto& tiles = shared_tiles<OutputTiles<T>>();
    const auto block = static_cast<int>(blockIdx.x);
    const auto chunk = HeadChunk<T>::in_slot(in, block / in.heads, block % in.heads);
    if (chunk.count == 0) return;
    tiles.decays.fill(chunk);
    for (int column = 0; column < in.value_size; column += result_columns) {
        ChunkSums sums;
        tiles.matmuls.template add<MatmulForm::a_b>(sums, chunk.keys(in.q), chunk.state(states).from(0, column),
                                                    in.key_size);
        scale_rows(sums, tiles.decays.e, in.scale);
        tiles.matmuls.template add<MatmulForm::a_b>(sums, chunk.square(in.p), chunk.values(out).from(0, column),
                                                    chunk.count);
        sums.write(chunk.values(out).from(first_row(), column));
    }
}

}  // namespace

void cuda::prepare_chunks(Gpu& gpu, const DeltaRuleInputs& in, const ChunkMatrices& matrices) {
    with_float_type(in.q.dtype(), [&]<class T>(T) {
        launch<delta_prepare_kernel<T>>(gpu,
                                        {in.chunk_slots() * in.value_heads(), tile_threads, sizeof(PrepareTiles<T>)},
                                        RuleInputs<T>(in, matrices), in.gates);
    });
}

void DeltaRuleForward::cuda(Gpu& gpu) const {
    const ChunkMatrices matrices(gpu, in);
    prepare_chunks(gpu, in, matrices);
    with_padded_keys(in, [&]<class T, int d>(PaddedKeys<T, d>, int64_t scan_blocks) {
        const RuleInputs<T> inputs(in, matrices);
        launch<delta_scan_kernel<T, d>>(gpu, {scan_blocks, tile_threads, sizeof(ScanTiles<T, d>)}, out, states, carried,
                                        inputs);
        launch<delta_output_kernel<T>>(gpu, {in.chunk_slots() * in.value_heads(), tile_threads, sizeof(OutputTiles<T>)},
                                       out, states, inputs);
    });
}

}  // namespace titanite
