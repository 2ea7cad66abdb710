// Quantizes frozen weights as they are loaded, a chunk at a time, so that no more than that is ever held unquantized.
#pragma once

#include "model/io/slices.h"

namespace titanite {

// This rank's shard of a quantized buffer, as the buffer keeps it.
//
// The blocks are those of the checkpoint's matrices, whatever part of them a rank has. So `fill` is asked for all of
// each block that a chunk touches, and the values are the same in every layout.
std::vector<int32_t> quantize_shard(ParamBuffer& buffer, const ChunkVisitor& fill);

}  // namespace titanite
