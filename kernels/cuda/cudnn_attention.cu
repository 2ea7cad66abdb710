// Decides whether cuDNN computes an attention, and puts the tensors into the forms that it takes.
#include "core/log.h"
#include "core/text.h"
#include "kernels/cuda/cudnn_attention.h"
#include "kernels/cuda/cudnn_graph.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/reduce.cuh"

namespace titanite::cuda {
namespace {

// Earlier versions have known faults in packed attention, or lack it on some GPUs.
constexpr int64_t oldest_version = 91801;

constexpr int block_threads = 128;

// The sequences as cuDNN wants them: for each of q, k, v, out and lse, the element at which each one starts.
struct Slots {
    static constexpr int tables = forward_operands + 1;

    __device__ void set(int64_t slot, int32_t first_token, int32_t length) const {
        if (slot < count) lengths[slot] = length;
#pragma unroll
        for (int i = 0; i < tables; i++) offsets[i][slot] = first_token * strides[i];
    }

    int64_t count;
    int32_t* lengths;
    int64_t* offsets[tables];
    int64_t strides[tables];
};

// cuDNN allows empty slots only at the end, so empty sequences are left out. One warp does it all: a vote tells each
// lane how many of the sequences before its own are kept.
__global__ void fill_slots(Slots slots, const int32_t* token_offsets, int sequences) {
    const int lane = static_cast<int>(threadIdx.x);
    int filled = 0;
    for (int first = 0; first < sequences; first += warp_size) {
        const int i = first + lane;
        const int32_t length = i < sequences ? token_offsets[i + 1] - token_offsets[i] : 0;
        const uint32_t kept = __ballot_sync(all_lanes, length > 0);
        if (length > 0) slots.set(filled + __popc(kept & ((1U << lane) - 1)), token_offsets[i], length);
        filled += __popc(kept);
    }
    for (int slot = filled + lane; slot <= slots.count; slot += warp_size) slots.set(slot, token_offsets[sequences], 0);
}

// A matrix whose rows are heads side by side. Sizes count bf16 numbers.
struct Heads {
    bool is_wide() const { return reinterpret_cast<uintptr_t>(data) % 16 == 0 && stride % 8 == 0 && size % 8 == 0; }

    Bf16* data;
    int64_t stride;
    int size;
};

// Copies each head, cut short or filled up with zeros. A block owns a token. Memory bandwidth is the limit.
template <class Chunk>
__global__ void copy_heads(Heads to, Heads from, int heads) {
    constexpr int step = sizeof(Chunk) / 2;
    Bf16* target = to.data + blockIdx.x * to.stride;
    const Bf16* source = from.data + blockIdx.x * from.stride;
    for (int column = step * static_cast<int>(threadIdx.x); column < heads * to.size; column += step * block_threads) {
        const int head = column / to.size;
        const int inside = column % to.size;
        Chunk chunk{};
        if (inside < from.size) chunk = *reinterpret_cast<const Chunk*>(source + head * from.size + inside);
        *reinterpret_cast<Chunk*>(target + column) = chunk;
    }
}

// Moves lse between (T, Hq) and (slots, Hq, longest), whose spare places get zeros. A block owns a head of one slot.
__global__ void move_lse(float* packed, float* spread, Slots slots, int heads, int64_t longest, bool to_spread) {
    const int64_t slot = blockIdx.x / heads;
    float* column = packed + slots.offsets[Slots::tables - 1][slot] + blockIdx.x % heads;
    float* row = spread + blockIdx.x * longest;
    const int length = slots.lengths[slot];
    for (int64_t token = threadIdx.x; token < longest; token += block_threads) {
        if (to_spread) {
            row[token] = token < length ? column[token * heads] : 0;
        } else if (token < length) {
            column[token * heads] = row[token];
        }
    }
}

// One attention, from our tensors to cuDNN's and back.
class Call {
public:
    Call(Gpu& gpu, const AttentionForward& op, const CudnnLayout& layout, int64_t scratch_bytes)
        : gpu_(gpu),
          op_(op),
          layout_(layout),
          shape_(layout.shape),
          scratch_(gpu.scratch(DType::uint8, scratch_bytes)) {}

    void run(Cudnn& cudnn) {
        CudnnAddresses addresses{.lengths = at<void>(layout_.lengths_at),
                                 .lse = shape_.packed_lse ? op_.lse.address() : at<void>(layout_.lse_at),
                                 .workspace = at<void>(layout_.workspace_at)};
        for (int i = 0; i < shape_.operands(); i++)
            addresses.operands[i] = layout_.copy_at[i] ? at<void>(*layout_.copy_at[i]) : layout_.operands[i].address();
        Slots slots{shape_.slots, at<int32_t>(layout_.lengths_at)};
        for (int i = 0; i < Slots::tables; i++) {
            addresses.offsets[i] = slots.offsets[i] = at<int64_t>(layout_.offsets_at[i]);
            slots.strides[i] = i < forward_operands ? shape_.strides[i] : shape_.heads;
        }

        launch<fill_slots>(gpu_, {1, warp_size}, slots, op_.sequences.query_offsets.data<int32_t>(),
                           static_cast<int>(op_.sequences.count()));
        convert(slots, false);
        cudnn.run(shape_, addresses);
        convert(slots, true);
    }

private:
    template <class T>
    T* at(int64_t offset) const {
        return reinterpret_cast<T*>(scratch_.address() + offset);
    }

    // Inputs go into the scratch, or outputs come from it.
    void convert(const Slots& slots, bool outputs) {
        for (int i = 0; i < shape_.operands(); i++) {
            if (!layout_.copy_at[i] || shape_.is_output(i) != outputs) continue;
            const Tensor& tensor = layout_.operands[i];
            const Heads ours{tensor.data<Bf16>(), tensor.stride(), static_cast<int>(shape_.head_size)};
            const Heads theirs{at<Bf16>(*layout_.copy_at[i]), shape_.strides[i % forward_operands],
                               static_cast<int>(shape_.padded_head_size())};
            const auto copy = ours.is_wide() ? launch<copy_heads<uint4>, Heads, Heads, int>
                                             : launch<copy_heads<Bf16>, Heads, Heads, int>;
            copy(gpu_, {tensor.rows(), block_threads}, outputs ? ours : theirs, outputs ? theirs : ours,
                 static_cast<int>(shape_.heads_of(i)));
        }
        if (!shape_.packed_lse && shape_.backward != outputs) {
            launch<move_lse>(gpu_, {shape_.slots * shape_.heads, block_threads}, op_.lse.data<float>(),
                             at<float>(layout_.lse_at), slots, static_cast<int>(shape_.heads), shape_.longest,
                             shape_.backward);
        }
    }

    Gpu& gpu_;
    const AttentionForward& op_;
    const CudnnLayout& layout_;
    const CudnnShape& shape_;
    Tensor scratch_;
};

struct Library {
    explicit Library(const Gpu& gpu) : cudnn(gpu.facts().architecture, gpu.stream()) {}

    Cudnn cudnn;
    bool warned = false;
};

std::string version_text(int64_t number) {
    return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

// Why cuDNN cannot do it; empty if it can.
//
// A plan that was not prepared is compiled and loaded in mid-step, and loading may wait for the collectives that are
// running. That is no more than a download does. It cannot deadlock, since all ranks start their collectives in one
// order, and so the rank that is furthest behind waits only for those that all the others have started.
std::string obstacle(Gpu& gpu, const CudnnLayout& layout, int64_t declared_bytes) {
    if (Cudnn::version() < oldest_version)
        return fmt::format("it is {}, older than {}", version_text(Cudnn::version()), version_text(oldest_version));
    if (layout.shape.deterministic && !layout.shape.packed_lse)
        return fmt::format("on sm_{} it has no backward for --deterministic", gpu.facts().architecture);
    if (layout.is_too_wide())
        return fmt::format("on sm_{} it has no backward for heads of {}", gpu.facts().architecture,
                           layout.shape.head_size);
    const CudnnPlan& plan = gpu.library<Library>().cudnn.plan(layout.shape);
    if (!plan.graph) return fmt::format("it declined, saying \"{}\"", plan.refusal);

    // A user who asks for cuDNN may spend whatever memory happens to be free on it.
    const int64_t bytes = layout.workspace_at + plan.workspace_bytes;
    if (bytes <= declared_bytes) return "";
    if (gpu.settings.attention == AttentionKernels::cudnn && gpu.arena().has_room(bytes)) return "";
    return fmt::format("it needs {} of scratch, which is more than there is for it", format_bytes(bytes));
}

bool is_wanted(const Gpu& gpu, const AttentionForward& op) {
    if (gpu.settings.attention == AttentionKernels::native || !suits_cudnn(op)) return false;
    return gpu.settings.attention == AttentionKernels::cudnn || prefers_cudnn(gpu.facts().architecture);
}

bool run(Gpu& gpu, const AttentionForward& op, CudnnLayout layout, int64_t declared_bytes) {
    const bool demanded = gpu.settings.attention == AttentionKernels::cudnn;
    if ((layout.is_wasteful() || layout.is_too_wide()) && !demanded) return false;
    Library& library = gpu.library<Library>();
    // A prepared plan may be for more tokens. Its workspace is then larger, but is given back at once.
    const CudnnShape prepared = library.cudnn.nearest(layout.shape);
    const int64_t more_bytes = prepared.workspace_bound() - layout.shape.workspace_bound();
    if (more_bytes > 0 && (declared_bytes + more_bytes <= gpu_scratch_outside_arena ||
                           gpu.arena().has_room(declared_bytes + more_bytes))) {
        layout.shape = prepared;
        declared_bytes += more_bytes;
    }
    if (const std::string reason = obstacle(gpu, layout, declared_bytes); !reason.empty()) {
        if (demanded) throw InputError("cuDNN cannot compute this attention: {}. Use --attention native", reason);
        if (!std::exchange(library.warned, true))
            log::warning(fmt::format("attention falls back from cuDNN to titanite's own kernels: {}", reason));
        return false;
    }
    Call(gpu, op, layout, layout.workspace_at + library.cudnn.plan(layout.shape).workspace_bytes).run(library.cudnn);
    return true;
}

}  // namespace

bool run_with_cudnn(Gpu& gpu, const AttentionForward& op) {
    return is_wanted(gpu, op) && run(gpu, op, CudnnLayout(op, gpu.facts().architecture), op.gpu_scratch_bytes());
}

bool run_with_cudnn(Gpu& gpu, const AttentionBackward& op) {
    return is_wanted(gpu, op.forward) &&
           run(gpu, op.forward, CudnnLayout(op, gpu.facts().architecture, gpu.settings.deterministic),
               op.gpu_scratch_bytes());
}

void prepare_cudnn(Gpu& gpu, const std::vector<CudnnShape>& shapes, int threads) {
    if (Cudnn::version() >= oldest_version) gpu.library<Library>().cudnn.prepare(shapes, threads);
}

}  // namespace titanite::cuda
