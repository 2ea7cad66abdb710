// What data/media/image.cpp needs from each file format. Nothing here applies the orientation.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/error.h"
#include "data/media/image.h"

namespace titanite {

// An image file, read piece by piece so that measuring a photo costs a few kilobytes.
class ImageFile {
public:
    // Each visit to the disk fetches at least `read_ahead` bytes, and adds them to `bytes_read`.
    ImageFile(Media source, int64_t read_ahead, int64_t& bytes_read);

    std::string name() const { return source_.name(); }
    int64_t size() const { return size_; }

    // Valid until the next call. Bytes beyond the end are an error.
    std::string_view read(int64_t offset, int64_t count);
    // As a stream: copies what there is from `offset` on, moves that, and returns the count.
    int64_t read_on(int64_t& offset, void* bytes, int64_t count);

    InputError cut_off() const;
    InputError damaged(std::string_view cause) const;

private:
    Media source_;
    std::optional<File> file_;  // unless the source holds the bytes
    int64_t size_;
    int64_t read_ahead_;
    int64_t& bytes_read_;
    int64_t window_offset_ = 0;
    std::string window_;
};

struct ImageHeader {
    ImageSize size;                      // as stored
    std::string exif;                    // empty if there is none
    std::string xmp;                     // likewise
    std::optional<int64_t> orientation;  // EXIF's code, in a format that has it as a field
};

// libjpeg and libpng want error handlers that never return. Ours throw, which unwinds through their C frames as it does
// through qsort's, and runs the destructors that longjmp would skip.
ImageHeader read_jpeg_header(ImageFile& file);
ImageHeader read_png_header(ImageFile& file);
ImageHeader read_webp_header(ImageFile& file);
ImageHeader read_gif_header(ImageFile& file);
ImageHeader read_bmp_header(ImageFile& file);
ImageHeader read_tiff_header(ImageFile& file);

// These fill an image that already has the header's size.
void decode_jpeg(ImageFile& file, Image& image);
void decode_png(ImageFile& file, Image& image);
void decode_webp(ImageFile& file, Image& image);
void decode_gif(ImageFile& file, Image& image);
void decode_bmp(ImageFile& file, Image& image);
void decode_tiff(ImageFile& file, Image& image);

}  // namespace titanite
