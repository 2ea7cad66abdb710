// Samples that are too long: cutting them, and finding the flags that would make them fit.
#pragma once

#include "data/chat/encoder.h"

namespace titanite {

// Cuts a longer sample to --max-tokens. If it would lose an image or all its labels, that is an InputError.
void truncate_sample(Sample& sample, const Encoder& encoder);

// The flags under which the sample's images and videos take at most `room` tokens. Empty if there are none.
std::string flags_to_shrink(const Sample& sample, int64_t room, const Encoder& encoder);

}  // namespace titanite
