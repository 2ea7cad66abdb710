// How an attention is put to cuDNN: the rounded shape of its plan, and what lies where in its scratch.
//
// This is arithmetic alone and needs no CUDA, since a dry run must know the size of that scratch in any build.
#pragma once

#include <array>
#include <compare>
#include <optional>
#include <vector>

#include "kernels/attention.h"

namespace titanite {

// Operands are numbered q, k, v, out, and then their gradients in the same order. A gradient lies as its tensor does.
constexpr int forward_operands = 4;
constexpr int backward_operands = 8;

// All that one compiled plan depends on.
struct CudnnShape {
    bool backward;
    bool causal;
    bool deterministic;
    bool packed_lse;  // (T, Hq) as we keep it, rather than (slots, Hq, longest)
    int64_t slots;    // at least the count of sequences; the spare ones are empty
    int64_t longest;  // at least the longest sequence
    int64_t tokens;   // at least all the tokens; 0 where the plan does not ask
    int64_t heads;
    int64_t key_heads;
    int64_t head_size;
    std::array<int64_t, forward_operands> strides;  // elements from one token to the next

    // Zeros add nothing to a score. Unless heads are a multiple of 16, cuDNN's workspace grows with slots * longest.
    int64_t padded_head_size() const { return round_up(head_size, 16); }
    int64_t operands() const { return backward ? backward_operands : forward_operands; }
    int64_t heads_of(int operand) const { return operand % 4 == 1 || operand % 4 == 2 ? key_heads : heads; }
    bool is_output(int operand) const { return backward ? operand >= 4 && operand < 7 : operand == 3; }

    // What the plans for Hopper and Blackwell ask for, bar the deterministic backward on Hopper.
    int64_t workspace_bound() const;

    auto operator<=>(const CudnnShape&) const = default;  // NOLINT(modernize-use-nullptr): clang 14 misreads this
};

// On Hopper and Blackwell, whose own instructions it uses. Elsewhere it needs far more memory, and has had more faults.
inline bool prefers_cudnn(int architecture) { return architecture / 10 == 9 || architecture / 10 == 10; }

inline int64_t largest_cudnn_backward_head(int architecture) { return architecture / 10 == 9 ? 256 : 128; }

// Self-attention in bf16 without a window, with something to compute.
bool suits_cudnn(const AttentionForward& op);

// The most that a run expects in one call of attention.
struct AttentionBounds {
    int64_t sequences;
    int64_t tokens;
};

// A plan for every call that is like `example` but for its sequences, and within the bounds.
std::vector<CudnnShape> shapes_within(CudnnShape example, const AttentionBounds& bounds);

class CudnnLayout {
public:
    static constexpr int usual_architecture = 90;

    explicit CudnnLayout(const AttentionForward& op, int architecture = usual_architecture);
    explicit CudnnLayout(const AttentionBackward& op, int architecture = usual_architecture,
                         bool deterministic = false);

    // Then cuDNN needs memory for every slot at full length, or for every pair of tokens in it.
    bool is_wasteful() const { return wasteful_; }
    bool is_too_wide() const { return too_wide_; }  // for the backward on this GPU
    int64_t scratch_bound() const { return workspace_at + shape.workspace_bound(); }
    int launches() const;  // one to fill the slots, the copies, and cuDNN's call

    CudnnShape shape{};
    std::array<Tensor, backward_operands> operands;

    // Bytes from the start of the scratch.
    std::array<std::optional<int64_t>, backward_operands> copy_at;  // of each operand that cannot be used in place
    int64_t lengths_at = 0;                                         // (slots) int32
    std::array<int64_t, forward_operands + 1> offsets_at{};         // (slots + 1) int64 for each of q, k, v, out, lse
    int64_t lse_at = 0;                                             // unless it is packed
    int64_t workspace_at = 0;                                       // it comes last, so it can be of any size

private:
    void round_shape(const AttentionForward& op, int architecture);
    void cut_scratch();

    bool wasteful_ = false;
    bool too_wide_ = false;
};

}  // namespace titanite
