#include "kernels/cudnn_layout.h"

#include <algorithm>
#include <utility>

namespace titanite {
namespace {

constexpr int64_t most_sequences = 32768;  // cuDNN's grids have a dimension for them, and that stops at 65,535

// A plan's slots and its longest sequence are each one of these, times a power of `growth`.
constexpr int64_t fewest_slots = 8;
constexpr int64_t shortest = 1024;
constexpr int64_t growth = 4;

// The first of least, least * factor, least * factor², ... that holds n.
int64_t bucket(int64_t n, int64_t least, int64_t factor) {
    while (least < n) least *= factor;
    return least;
}

int64_t round_tokens(int64_t tokens) { return bucket(tokens, 2048, 2); }

bool is_aligned(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.address()) % 16 == 0; }

}  // namespace

// The backward sums dq in fp32, and keeps dk and dv for every query head until it adds up each group.
int64_t CudnnShape::workspace_bound() const {
    const int64_t floats_per_head = (heads == key_heads ? 1 : 3) * padded_head_size() + 4;
    return tokens * heads * floats_per_head * 4 + slots * 1024 + 65536;
}

bool suits_cudnn(const AttentionForward& op) {
    const Sequences& sequences = op.sequences;
    return op.q.dtype() == DType::bf16 && op.q.rows() > 0 && sequences.window == 0 &&
           sequences.count() <= most_sequences &&
           sequences.query_offsets.address() == sequences.key_offsets.address() && op.lse.contiguous() &&
           is_aligned(op.lse);
}

// More tokens cost only workspace, so one count of them serves all.
std::vector<CudnnShape> shapes_within(CudnnShape example, const AttentionBounds& bounds) {
    if (example.tokens > 0) example.tokens = round_tokens(bounds.tokens);
    const int64_t most_slots =
        bucket(std::min({bounds.sequences, bounds.tokens, most_sequences}), fewest_slots, growth);
    std::vector<CudnnShape> shapes;
    for (example.slots = fewest_slots; example.slots <= most_slots; example.slots *= growth) {
        for (example.longest = shortest; example.longest <= bucket(bounds.tokens, shortest, growth);
             example.longest *= growth)
            shapes.push_back(example);
    }
    return shapes;
}

CudnnLayout::CudnnLayout(const AttentionForward& op, int architecture) : operands{op.q, op.k, op.v, op.out} {
    round_shape(op, architecture);
    cut_scratch();
}

CudnnLayout::CudnnLayout(const AttentionBackward& op, int architecture, bool deterministic)
    : shape{.backward = true, .deterministic = deterministic}, operands{op.forward.q,   op.forward.k, op.forward.v,
                                                                        op.forward.out, op.dq,        op.dk,
                                                                        op.dv,          op.dout} {
    round_shape(op.forward, architecture);
    cut_scratch();
}

// Each new shape compiles for about a second, and a spare slot costs only blocks that end at once, so sizes are rounded
// far up. Where the spare room takes memory, they are rounded less. A multiple of 128 also keeps clear of a fault in
// Hopper's backward: when `longest` is 64 beyond one, a row whose lse is below -88.7 can make dq NaN.
void CudnnLayout::round_shape(const AttentionForward& op, int architecture) {
    const int generation = architecture / 10;
    shape.causal = op.sequences.causal;
    shape.packed_lse = generation != 8 && generation != 12;
    wasteful_ = !shape.packed_lse || (shape.deterministic && generation != 10);
    too_wide_ = shape.backward && op.head_size() > largest_cudnn_backward_head(architecture);
    const int64_t count = op.sequences.count();
    shape.slots = wasteful_ ? bucket(count, 1, 2) : bucket(count, fewest_slots, growth);
    shape.longest = wasteful_ ? bucket(op.sequences.longest, 128, 2) : bucket(op.sequences.longest, shortest, growth);
    shape.tokens = shape.backward && shape.packed_lse ? round_tokens(op.q.rows()) : 0;
    shape.heads = op.heads();
    shape.key_heads = op.key_heads();
    shape.head_size = op.head_size();
}

// The forward reads columns of a wider tensor where they lie. The backward takes dense tensors only, because its
// workspace is laid out like the gradients, gaps and all.
void CudnnLayout::cut_scratch() {
    const auto take = [&](int64_t bytes) {
        return std::exchange(workspace_at, workspace_at + round_up(bytes, Arena::alignment));
    };
    for (int i = 0; i < shape.operands(); i++) {
        const Tensor& tensor = operands[i];
        const int64_t width = shape.heads_of(i) * shape.padded_head_size();
        const bool in_place = tensor.columns() == width && is_aligned(tensor) &&
                              (shape.backward ? tensor.stride() == width : tensor.stride() % 8 == 0);
        shape.strides[i % forward_operands] = in_place ? tensor.stride() : width;
        if (!in_place) copy_at[i] = take(tensor.rows() * width * size_of(DType::bf16));
    }
    lengths_at = take(shape.slots * 4);
    for (int64_t& at : offsets_at) at = take((shape.slots + 1) * 8);
    if (!shape.packed_lse) lse_at = take(shape.slots * shape.heads * shape.longest * 4);
}

int CudnnLayout::launches() const {
    const auto copies = std::count_if(copy_at.begin(), copy_at.end(), [](const auto& at) { return at.has_value(); });
    return 2 + static_cast<int>(copies) + (shape.packed_lse ? 0 : 1);
}

int AttentionForward::gpu_launches() const { return suits_cudnn(*this) ? CudnnLayout(*this).launches() : 1; }
int AttentionBackward::gpu_launches() const { return suits_cudnn(forward) ? CudnnLayout(*this).launches() : 3; }

int64_t AttentionForward::gpu_scratch_bytes() const {
    return suits_cudnn(*this) ? CudnnLayout(*this).scratch_bound() : 0;
}

// Our own kernels keep two numbers for each of lse.
int64_t AttentionBackward::gpu_scratch_bytes() const {
    return std::max(2 * forward.lse.bytes(), suits_cudnn(forward) ? CudnnLayout(*this).scratch_bound() : 0);
}

}  // namespace titanite
