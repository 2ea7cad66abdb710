// What the forward and backward kernels of the delta rule share. The letters are those of kernels/delta_rule.h.
//
// Only the state has to go through a sequence's chunks in order. So the work is cut into two kinds of kernel:
//
//   - In a scan, a block owns some columns of one head's state, and walks through a sequence with them in its
//   registers.
//     It does the least that the next chunk must wait for, and leaves each chunk's state in memory. Latency is its
//     limit.
//   - In the others, a block owns one chunk of one head, and all chunks run at once. They are made of small matmuls,
//   for
//     which the bandwidth of the L2 cache is the limit.
//
// In bf16 every matmul runs on the tensor cores. The scans' states, the triangular inverse and all sums are in fp32.
#pragma once

#include "kernels/cuda/warp_matmul.cuh"
#include "kernels/delta_rule.h"

namespace titanite::cuda {

// Passed from kernel to kernel. Each has a row for each token, with the heads side by side.
struct ChunkMatrices {
    ChunkMatrices(Gpu& gpu, const DeltaRuleInputs& in)
        : w(gpu.scratch(in.q.dtype(), in.q.rows(), in.value_heads() * delta_chunk)),
          p(gpu.scratch(w.dtype(), w.rows(), w.columns())),
          c(gpu.scratch(DType::fp32, w.rows(), 2 * in.value_heads())) {}

    Tensor w, p;
    Tensor c;  // and after all the heads' c, the backward's diagonals of M
};

// Fills them.
void prepare_chunks(Gpu& gpu, const DeltaRuleInputs& in, const ChunkMatrices& matrices);

template <class T>
struct RuleInputs {
    RuleInputs(const DeltaRuleInputs& in, const ChunkMatrices& matrices)
        : q(in.q),
          k(in.k),
          v(in.v),
          w(matrices.w),
          p(matrices.p),
          c(matrices.c),
          offsets(in.offsets.data<int32_t>()),
          sequences(static_cast<int>(in.sequences())),
          heads(static_cast<int>(in.value_heads())),
          sharing(static_cast<int>(in.value_heads() / in.key_heads)),
          key_size(static_cast<int>(in.key_size())),
          value_size(static_cast<int>(in.value_size())),
          scale(in.scale()) {}

    Matrix<const T> q, k, v;
    Matrix<T> w, p;
    Matrix<float> c;
    const int32_t* offsets;
    int sequences;
    int heads;    // of values
    int sharing;  // value heads to a key head
    int key_size;
    int value_size;
    float scale;
};

template <class T>
__device__ Window<const T> to_read(const Window<T>& x) {
    return {x.data, x.stride, x.rows, x.columns};
}

// One chunk of one value head, and its parts of the tensors.
template <class T>
struct HeadChunk {
    // The chunk with that slot. A spare slot has no tokens.
    __device__ static HeadChunk in_slot(const RuleInputs<T>& in, int slot, int head) {
        const GroupTile tile = find_group_tile(in.offsets, in.sequences, delta_chunk, slot);
        const int start = in.offsets[tile.group], left = max(in.offsets[tile.group + 1] - start - tile.first, 0);
        return {in, slot, head, left > 0 ? start + tile.first : 0, min(left, delta_chunk)};
    }

    template <class U>
    __device__ Window<U> keys(const Matrix<U>& x) const {
        return window(x, first, count, head / in.sharing * in.key_size, in.key_size);
    }
    template <class U>
    __device__ Window<U> values(const Matrix<U>& x) const {
        return window(x, first, count, head * in.value_size, in.value_size);
    }
    __device__ Window<T> square(const Matrix<T>& x) const {
        return window(x, first, count, head * delta_chunk, delta_chunk);
    }
    template <class U>
    __device__ Window<U> state(const Matrix<U>& x) const {
        return window(x, (int64_t{slot} * in.heads + head) * in.key_size, in.key_size, 0, in.value_size);
    }

    // Tokens past the end count as the last, so that nothing fades in them.
    __device__ float c(int token) const { return in.c[first + min(token, count - 1)][head]; }

    const RuleInputs<T>& in;
    int slot;
    int head;
    int first;
    int count;
};

// A chunk's c, e and f in shared memory. They are there after the next barrier.
struct Decays {
    template <class T>
    __device__ void fill(const HeadChunk<T>& chunk) {
        if (threadIdx.x >= delta_chunk) return;
        const float mine = chunk.c(static_cast<int>(threadIdx.x)), last = chunk.c(delta_chunk - 1);
        c[threadIdx.x] = mine;
        e[threadIdx.x] = fast_exp(mine);
        f[threadIdx.x] = fast_exp(last - mine);
    }

    __device__ float between(int later, int earlier) const {
        return earlier <= later ? fast_exp(c[later] - c[earlier]) : 0;
    }
    __device__ float kept() const { return e[delta_chunk - 1]; }

    float c[delta_chunk], e[delta_chunk], f[delta_chunk];
};

// --- For the kernels whose blocks own a chunk

// A block's result has a row for each token and 64 columns, and each warp has 16 of the rows.
constexpr int result_columns = 64;
using ChunkSums = Sums<16, result_columns>;

__device__ inline int first_row() { return 16 * warp(); }

template <class T>
struct MatmulTiles {
    static constexpr int step = 32;

    // An operand's depth runs along its rows or down its columns.
    union Either {
        Tile<T, 64, step> along;
        Tile<T, step, 64> down;
    };

    // sums += the top left 64 x 64 of a product of two matrices in global memory, over so much depth. The whole block
    // must call this. It begins with a barrier, so the matrices may be what the block has just written.
    template <MatmulForm form, class A, class B>
    __device__ __forceinline__ void add(ChunkSums& sums, const Window<A>& a, const Window<B>& b, int depth) {
        constexpr bool a_down = form == MatmulForm::at_b, b_down = form != MatmulForm::a_bt;
        const auto fetch = [&](int index, int side) {
            fetch_step<a_down>(left[side], to_read(a), index);
            fetch_step<b_down>(right[side], to_read(b), index);
        };
        const auto use = [&](int, int side) {
            if (first_row() < (a_down ? a.columns : a.rows))
                multiply<form>(sums, tile<a_down>(left[side]), tile<b_down>(right[side]), first_row());
        };
        __syncthreads();
        pipeline((depth + step - 1) / step, fetch, use);
    }

    template <bool down>
    __device__ static auto& tile(Either& either) {
        if constexpr (down) {
            return either.down;
        } else {
            return either.along;
        }
    }
    template <bool down>
    __device__ static void fetch_step(Either& to, const Window<const T>& from, int index) {
        tile<down>(to).fetch(down ? from.from(index * step) : from.from(0, index * step));
    }

    Either left[2], right[2];
};

// Multiplies each token's row by its factor.
__device__ __forceinline__ void scale_rows(ChunkSums& sums, const float* factors, float common = 1) {
    sums.for_each([&](float& sum, Spot at) { sum *= common * factors[first_row() + at.row]; });
}

template <class T>
__device__ float element(const Window<T>& x, int row, int column) {
    return x.has(row, column) ? load<1>(x.at(row, column))[0] : 0;
}

// --- For the scans
//
// Everything is transposed here, so that a warp's 16 rows are columns of the state. Those never meet each other, so
// each product's left side is in the warp's registers already, and only Q, K and W come through shared memory.

constexpr int scan_columns = 64;
using TokenSums = Sums<16, delta_chunk>;

// Calls body(sum, its place) for those that the window has. One pointer steps down the rows, since working out each
// address afresh would take more registers than are left.
template <class T, int columns, class Body>
__device__ __forceinline__ void match_transposed(Sums<16, columns>& sums, const Window<T>& x, const Body& body) {
    T* at = x.at(sums.column(0), sums.row(0));
#pragma unroll
    for (int c = 0; c < sums.own_columns; c++) {
#pragma unroll
        for (int r = 0; r < sums.own_rows; r++) {
            if (x.has(sums.column(c), sums.row(r))) body(sums.own(r, c), at + 8 * r);
        }
        at += (c % 2 == 0 ? 1 : 7) * x.stride;
    }
}

// The sums must be 0 beforehand.
template <class T, int columns>
__device__ __forceinline__ void read_transposed(Sums<16, columns>& sums, const Window<T>& from) {
    match_transposed(sums, from, [](float& sum, const T* at) { sum = load<1>(at)[0]; });
}

template <class T, int columns>
__device__ __forceinline__ void write_transposed(const Window<T>& to, Sums<16, columns>& sums) {
    match_transposed(sums, to, [](float sum, T* at) { store(at, Vec<1>{{sum}}); });
}

// The sequence, the head and the columns of a scan's block.
template <class T>
struct Scan {
    __device__ explicit Scan(const RuleInputs<T>& inputs) : in(inputs) {
        const int parts = (in.value_size + scan_columns - 1) / scan_columns, block = static_cast<int>(blockIdx.x);
        column = block % parts * scan_columns + first_row();
        head = block / parts % in.heads;
        sequence = block / parts / in.heads;
        start = in.offsets[sequence];
        tokens = in.offsets[sequence + 1] - start;
    }

    __device__ int chunks() const { return (tokens + delta_chunk - 1) / delta_chunk; }
    __device__ HeadChunk<T> chunk(int index) const {
        return {in, start / delta_chunk + sequence + index, head, start + index * delta_chunk,
                min(tokens - index * delta_chunk, delta_chunk)};
    }
    __device__ bool has_columns() const { return column < in.value_size; }  // this warp

    const RuleInputs<T>& in;
    int column;  // the warp's first
    int head;
    int sequence;
    int start;
    int tokens;
};

// In fp32 there is room for only one set of tiles, so a step's are fetched after the one before has ended.
template <class T>
constexpr int scan_sides = std::is_same_v<T, Bf16> ? 2 : 1;

template <class T, class Fetch, class Use>
__device__ __forceinline__ void scan_steps(int steps, const Fetch& fetch, const Use& use) {
    if constexpr (scan_sides<T> == 2) {
        pipeline(steps, fetch, use);
    } else {
        for (int step = 0; step < steps; step++) {
            __syncthreads();
            pipeline(
                1, [&](int, int) { fetch(step, 0); }, [&](int, int) { use(step, 0); });
        }
    }
}

template <class T, int d>
struct PaddedKeys {};

// Calls body(PaddedKeys<T, d>{}, how many blocks a scan has).
template <class Body>
void with_padded_keys(const DeltaRuleInputs& in, const Body& body) {
    EXPECT(in.key_size() <= largest_gpu_delta_key);
    const int64_t blocks = in.sequences() * in.value_heads() * divide_up(in.value_size(), scan_columns);
    with_float_type(in.q.dtype(), [&]<class T>(T) {
        if (in.key_size() <= 32) return body(PaddedKeys<T, 32>{}, blocks);
        body(PaddedKeys<T, 128>{}, blocks);
    });
}

}  // namespace titanite::cuda
