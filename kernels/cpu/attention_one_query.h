// Attention for a sequence with a single query and a KV cache, which is nearly all of generation's.
#pragma once

#include "kernels/attention.h"

namespace titanite::cpu {

// Computes the heads that share one key head of one sequence. `pair` is sequence * key heads + key head. For any other
// kind of sequence it does nothing, and returns false.
bool attend_one_query(const AttentionForward& op, int64_t pair);

}  // namespace titanite::cpu
