// Between flat buffers and a checkpoint's tensors: what loading and saving share.
#pragma once

#include <functional>
#include <span>

#include "model/io/hf_weights.h"
#include "model/model.h"

namespace titanite {

// Some consecutive elements of a slice, few enough to pass through the host. In a transposed slice they lie in one
// matrix. (A pipeline's chunks are another thing.)
struct Chunk {
    ParamBuffer& buffer;
    const Param& param;
    const TensorSlice& slice;
    Extent extent;      // in the slice
    int64_t in_buffer;  // where they start

    // Calls visit(first element in the whole tensor, those of the chunk) for each run that is consecutive in both.
    void for_each_run(const std::function<void(int64_t first, Extent part)>& visit) const;

    void read(const SafetensorsFile& file, const std::string& name, std::span<float> values) const;
    void write(const SafetensorsFile& file, const std::string& name, std::span<const float> values) const;
};

using ChunkVisitor = std::function<void(const Chunk&, std::span<float>)>;

// Over this rank's shards. The last gives all that the rank has of a slice as one chunk, however large.
void for_each_chunk(ParamBuffer& buffer, const std::function<void(const Chunk&)>& visit);
void for_each_chunk(Model& model, const std::function<void(const Chunk&)>& visit);
void for_each_share(Model& model, const std::function<void(const Chunk&)>& visit);

// The checkpoint's tensors, in the model's order.
std::vector<TensorSlice> all_tensors(const ModelSpec& spec, bool adapters_too = false);

// A linear layer's matrix, a router's, or experts': what an adapter can be on.
bool is_linear(const TensorSlice& tensor);

// For one expert's matrix that is a tensor of its own: the expert, and the matrix's first row in its stack. Any other
// tensor gives -1 and 0.
int64_t expert_of(const std::string& tensor);
int64_t row_in_stack(const TensorSlice& slice);

// Where PEFT's (out, r E) matrix has an element of the experts' b, whose shape is (E, out, r).
inline int64_t place_in_peft_b(const std::vector<int64_t>& shape, int64_t element) {
    return element % (shape[1] * shape[2]) * shape[0] + element / (shape[1] * shape[2]);
}

// For values on their way to the disk.
inline void expect_finite(const std::string& tensor, std::span<const float> values) {
    if (!all_finite(values)) throw RunError("{} is not finite, so training has diverged; try a lower --lr", tensor);
}

inline std::vector<int64_t> stored_shape(const TensorSlice& slice) {
    return slice.transposed ? std::vector{slice.shape[0], slice.shape[2], slice.shape[1]} : slice.shape;
}

// The names that a slice has in a checkpoint. A tied table may be there as the embedding, as the head, or as both.
inline std::vector<std::string> stored_names(const TensorSlice& slice, const ModelConfig& config,
                                             const TensorTypes& stored) {
    const std::string head = "lm_head.weight";
    const bool tied_table = config.decoder.tied && slice.name == config.decoder_prefix() + ".embed_tokens.weight";
    if (!tied_table || !stored.contains(head)) return {slice.name};
    return stored.contains(slice.name) ? std::vector{slice.name, head} : std::vector{head};
}

}  // namespace titanite
