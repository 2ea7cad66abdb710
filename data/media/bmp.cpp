// BMP without compression, which is a header, perhaps a palette, and the pixels as they are. Alpha is dropped.
#include <algorithm>
#include <array>
#include <cstring>

#include "data/media/image_formats.h"

namespace titanite {
namespace {

uint32_t little_endian_in(std::string_view bytes) {
    uint32_t value = 0;
    std::memcpy(&value, bytes.data(), std::min(bytes.size(), sizeof value));
    return value;
}

struct BmpLayout {
    explicit BmpLayout(ImageFile& file) {
        const auto field = [&](int64_t offset, int64_t bytes = 4) {
            return little_endian_in(file.read(offset, bytes));
        };
        const int64_t header_bytes = field(14), height = static_cast<int32_t>(field(22)), compression = field(30);
        const bool has_masks = compression == 3;
        size = {static_cast<int32_t>(field(18)), std::abs(height)};
        is_top_down = height < 0;
        bits = field(28, 2);
        palette_offset = 14 + header_bytes;
        pixels_offset = field(10);
        if (header_bytes < 40 || (compression != 0 && !has_masks))
            throw InputError("{}: compressed and OS/2 BMP files are not supported; convert it to PNG", file.name());
        if (bits == 16) masks = {0x7c00, 0x3e0, 0x1f};
        if (has_masks) masks = {field(54), field(58), field(62)};
        const bool has_known_depth = bits == 1 || bits == 4 || bits == 8 || bits == 16 || bits == 24 || bits == 32;
        if (size.width <= 0 || height == 0 || !has_known_depth || pixels_offset < palette_offset ||
            std::ranges::count(masks, 0) > 0)
            throw file.damaged("bad BMP header");
    }

    ImageSize size;
    bool is_top_down;
    int64_t bits;  // for each pixel. Up to 8 are an index into the palette
    int64_t palette_offset;
    int64_t pixels_offset;
    std::array<uint32_t, 3> masks{0xff0000, 0xff00, 0xff};  // of red, green and blue
};

}  // namespace

ImageHeader read_bmp_header(ImageFile& file) { return {BmpLayout(file).size}; }

void decode_bmp(ImageFile& file, Image& image) {
    const BmpLayout bmp(file);
    const std::string palette(
        file.read(bmp.palette_offset, std::min<int64_t>(bmp.pixels_offset - bmp.palette_offset, 1024)));
    const int64_t row_bytes = (bmp.size.width * bmp.bits + 31) / 32 * 4;
    uint8_t* out = image.rgb.data();
    for (int64_t y = 0; y < bmp.size.height; y++) {
        const std::string_view row =
            file.read(bmp.pixels_offset + (bmp.is_top_down ? y : bmp.size.height - 1 - y) * row_bytes, row_bytes);
        for (int64_t bit = 0; bit < bmp.size.width * bmp.bits; bit += bmp.bits) {
            uint32_t pixel = little_endian_in(row.substr(bit / 8, (bmp.bits + 7) / 8));
            if (bmp.bits <= 8) {
                const size_t entry = 4 * (pixel >> (8 - bmp.bits - bit % 8) & ((1 << bmp.bits) - 1));
                pixel = little_endian_in(std::string_view(palette).substr(std::min(entry, palette.size())));
            }
            for (const uint32_t mask : bmp.masks) *out++ = uint64_t{255} * (pixel & mask) / mask;
        }
    }
}

}  // namespace titanite
