// Image files as 8-bit RGB, the way transformers loads them. Formats are told apart by their content.
#pragma once

#include <cstdint>
#include <vector>

#include "data/media/media.h"

namespace titanite {

// 16,384 x 16,384, which a 200-megapixel photo fits in. A larger image is refused before any of it is decoded.
constexpr int64_t most_image_pixels = int64_t{1} << 28;

struct ImageSize {
    int64_t width = 0;
    int64_t height = 0;

    bool operator==(const ImageSize&) const = default;
};

struct Image {
    ImageSize size;
    std::vector<uint8_t> rgb;  // (height, width, 3)
};

// Both apply the EXIF orientation, add what they read to `bytes_read`, and throw an InputError that names the file.
ImageSize read_image_size(const Media& source, int64_t& bytes_read);  // decodes no pixels
Image read_image(const Media& source, int64_t& bytes_read);

std::string encode_png(const Image& image);

}  // namespace titanite
