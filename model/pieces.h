// Between flat buffers and a checkpoint's tensors: what loading and saving share.
#pragma once

#include <span>

#include "model/checkpoint.h"
#include "model/model.h"

namespace titanite {

// Calls visit(param, piece, the piece's extent in the buffer) for each piece.
template <class Visit>
void for_each_piece(const ParamBuffer& buffer, const Visit& visit) {
    for (const Param& param : buffer.params()) {
        int64_t first = param.offset;
        for (const Piece& piece : param.pieces) {
            visit(param, piece, Extent{first, piece.size()});
            first += piece.size();
        }
    }
}

// Calls visit(extent) for parts of `wanted`, an extent of the piece, that are small enough to pass through the host.
// In a transposed piece each lies within one matrix.
template <class Visit>
void for_each_chunk(const Piece& piece, Extent wanted, const Visit& visit) {
    const int64_t length = piece.transposed ? piece.shape[1] * piece.shape[2] : 1 << 18;
    const int64_t end = wanted.first + wanted.count;
    for (int64_t first = wanted.first, stop = 0; first < end; first = stop) {
        stop = std::min(end, (first / length + 1) * length);
        visit(Extent{first, stop - first});
    }
}

inline std::vector<int64_t> stored_shape(const Piece& piece) {
    return piece.transposed ? std::vector{piece.shape[0], piece.shape[2], piece.shape[1]} : piece.shape;
}

// The names that a piece has in a checkpoint. A tied table may be there as the embedding, as the head, or as both.
inline std::vector<std::string> stored_names(const Piece& piece, const ModelConfig& config,
                                             const Checkpoint* checkpoint) {
    const std::string head = "lm_head.weight";
    const bool tied_table = config.decoder.tied && piece.name == config.decoder_prefix() + ".embed_tokens.weight";
    if (!tied_table || checkpoint == nullptr || !checkpoint->has(head)) return {piece.name};
    return checkpoint->has(piece.name) ? std::vector{piece.name, head} : std::vector{head};
}

}  // namespace titanite
