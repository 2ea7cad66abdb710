// What the layers keep of the tokens so far, while generating.
//
// It has a slot for each of the sequences that are under way. A pass has a sequence for every slot, in their order,
// with its new tokens: a prompt, one token, or none.
#pragma once

#include <vector>

#include "kernels/attention.h"

namespace titanite {

struct GenerationCache {
    struct Layer {
        Tensor keys_and_values;  // attention's KV cache: (slots capacity, 2 Hk d), with zeros where tokens are to come
        Tensor state;            // a delta net's: (slots Hv dk, dv) fp32
        Tensor recent;           // and the last inputs of its convolution: (slots (taps - 1), C)
    };
    std::vector<Layer> layers;

    // The rest is about the pass at hand. For attention:
    Tensor new_rows;      // (T): where the new tokens' keys and values go
    Sequences sequences;  // each slot's keys and then, as a sequence without queries, the slot's spare rows

    // The convolution runs on each slot's recent inputs followed by its new ones. These are places among those rows.
    Tensor joined_offsets;  // (slots + 1)
    Tensor recent_at;       // (slots (taps - 1))
    Tensor new_at;          // (T)
    Tensor last_at;         // (slots (taps - 1)): the next pass's recent inputs
};

}  // namespace titanite
