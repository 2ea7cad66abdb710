// Antialiased bicubic resizing, equal to the bit to torchvision's on 8-bit images on a CPU.
#pragma once

#include "data/media/image.h"

namespace titanite {

Image resize(const Image& image, ImageSize size);

}  // namespace titanite
