// What the forward and backward kernels of our own flash attention share.
//
// A block keeps a tile of one sequence and one head, queries or keys, and the other kind streams past it a step at a
// time. Scores exist only for one step, in registers. Heads are padded with zeros to `d`, one of a few sizes.
#pragma once

#include "kernels/attention.h"
#include "kernels/cuda/warp_matmul.cuh"

namespace titanite::cuda {

// As many rows as let two blocks share the shared memory of an A100's multiprocessor in bf16. With heads of 256, as
// many as let one block fit on any GPU.
template <class T, int d>
constexpr int step_rows = d > 128 && sizeof(T) == 4 ? 8 : (d > 80 ? 64 : 128) / sizeof(T);

// Scores are kept in base 2, since the GPU's exponential is 2^x.
template <class T>
struct AttentionInputs {
    explicit AttentionInputs(const AttentionForward& op)
        : q(op.q),
          k(op.k),
          v(op.v),
          query_offsets(op.sequences.query_offsets.data<int32_t>()),
          key_offsets(op.sequences.key_offsets.data<int32_t>()),
          sequences(static_cast<int>(op.sequences.count())),
          heads(static_cast<int>(op.heads())),
          key_heads(static_cast<int>(op.key_heads())),
          head_size(static_cast<int>(op.head_size())),
          causal(op.sequences.causal),
          reach(static_cast<int>(op.sequences.window > 0 ? op.sequences.window : INT32_MAX / 2)),
          scale(1 / std::sqrt(static_cast<float>(head_size))) {}

    __device__ int sharing() const { return heads / key_heads; }  // query heads to a key head
    __device__ float base2_scale() const { return scale * log2_e; }

    Matrix<const T> q, k, v;
    const int32_t* query_offsets;
    const int32_t* key_offsets;
    int sequences;
    int heads;
    int key_heads;
    int head_size;
    bool causal;
    int reach;  // the sliding window
    float scale;
};

// One sequence. Queries and keys are counted from its start.
struct Sequence {
    template <class T>
    __device__ Sequence(const AttentionInputs<T>& in, int index)
        : first_query(in.query_offsets[index]),
          queries(in.query_offsets[index + 1] - first_query),
          first_key(in.key_offsets[index]),
          keys(in.key_offsets[index + 1] - first_key),
          head_size(in.head_size),
          lead(in.causal ? keys - queries + 1 : keys),
          reach(in.reach) {}

    // A query sees the keys from forgotten() up to visible(), and a key is seen from first_to_see() up to
    // first_to_forget().
    __device__ int forgotten(int query) const { return max(query + lead - reach, 0); }
    __device__ int visible(int query) const { return min(query + lead, keys); }
    __device__ int first_to_see(int key) const { return max(key + 1 - lead, 0); }
    __device__ int first_to_forget(int key) const { return min(key + 1 - lead + reach, queries); }
    __device__ bool hides(int query, int key) const { return key >= visible(query) || key < query + lead - reach; }

    // Whether all of some consecutive queries see all of some consecutive keys, and whether none sees any.
    __device__ bool shows_all(int query, int query_count, int key, int key_count) const {
        return key + key_count <= visible(query) && key >= forgotten(query + query_count - 1);
    }
    __device__ bool hides_all(int query, int query_count, int key, int key_count) const {
        return key >= visible(query + query_count - 1) || key + key_count <= forgotten(query);
    }

    // One head of a tensor that has a row for each query, or for each key.
    template <class T>
    __device__ Window<T> by_query(const Matrix<T>& x, int head) const {
        return window(x, first_query, queries, head * head_size, head_size);
    }
    template <class T>
    __device__ Window<T> by_key(const Matrix<T>& x, int head) const {
        return window(x, first_key, keys, head * head_size, head_size);
    }

    // For scores with a row for each query. Most steps lie wholly inside the mask, and pay only the first test.
    template <int rows, int columns>
    __device__ __forceinline__ void mask(Sums<rows, columns>& scores, int query, int key) const {
        if (shows_all(query, rows, key, columns)) return;
        scores.for_each([&](float& score, Spot at) {
            if (hides(query + at.row, key + at.column)) score = -INFINITY;
        });
    }

    int first_query;
    int queries;
    int first_key;
    int keys;
    int head_size;
    int lead;  // how many keys query 0 sees, but for the window
    int reach;
};

// The tile of queries that a block owns. Late queries see the most keys, so they are started first.
struct QueryTile {
    template <class T>
    __device__ QueryTile(const AttentionInputs<T>& in, int size)
        : head(static_cast<int>(blockIdx.x % in.heads)),
          place(find_group_tile(in.query_offsets, in.sequences, size,
                                static_cast<int>((gridDim.x - 1 - blockIdx.x) / in.heads))) {}

    int head;
    GroupTile place;
};

template <class T, int d>
struct PaddedHeads {};

// Calls body(PaddedHeads<T, d>{}).
template <class Body>
void with_padded_heads(const AttentionForward& op, const Body& body) {
    EXPECT(op.head_size() <= largest_gpu_head);
    with_float_type(op.q.dtype(), [&]<class T>(T) {
        if (op.head_size() <= 32) return body(PaddedHeads<T, 32>{});
        if (op.head_size() <= 64) return body(PaddedHeads<T, 64>{});
        if (op.head_size() <= 80) return body(PaddedHeads<T, 80>{});
        if (op.head_size() <= 128) return body(PaddedHeads<T, 128>{});
        body(PaddedHeads<T, 256>{});
    });
}

}  // namespace titanite::cuda
