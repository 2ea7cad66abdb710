// WebP through libwebp. Alpha is dropped, and an animation gives its first frame.
#include <webp/decode.h>
#include <webp/demux.h>

#include <algorithm>
#include <memory>

#include "data/media/image_formats.h"

namespace titanite {
namespace {

const uint8_t* bytes_of(std::string_view text) { return reinterpret_cast<const uint8_t*>(text.data()); }

// A RIFF chunk is a type, a little-endian length, and content that is padded to an even length.
constexpr int64_t chunk_lead = 8;

int64_t chunk_length(ImageFile& file, int64_t offset) {
    const uint8_t* length = bytes_of(file.read(offset + 4, 4));
    return length[0] | length[1] << 8 | length[2] << 16 | int64_t{length[3]} << 24;
}

// Metadata follows the pixels, and libwebp finds it only with the whole file in memory. It counts only if the extended
// header announces it.
void read_metadata(ImageFile& file, int64_t end, ImageHeader& header) {
    constexpr int64_t first_chunk = 12;
    if (file.read(first_chunk, 4) != "VP8X") return;
    const uint8_t flags = *bytes_of(file.read(first_chunk + chunk_lead, 1));
    for (int64_t offset = first_chunk; offset + chunk_lead <= end && (flags & (EXIF_FLAG | XMP_FLAG));) {
        const std::string type(file.read(offset, 4));
        const int64_t length = chunk_length(file, offset);
        if (type == "EXIF" && (flags & EXIF_FLAG)) header.exif = file.read(offset + chunk_lead, length);
        if (type == "XMP " && (flags & XMP_FLAG)) header.xmp = file.read(offset + chunk_lead, length);
        offset += chunk_lead + length + length % 2;
    }
}

}  // namespace

ImageHeader read_webp_header(ImageFile& file) {
    const int64_t end = chunk_lead + chunk_length(file, 0);
    if (end > file.size()) throw file.cut_off();
    const std::string_view start = file.read(0, std::min<int64_t>(file.size(), 64));
    int width = 0, height = 0;
    if (!WebPGetInfo(bytes_of(start), start.size(), &width, &height)) throw file.damaged("bad WebP header");
    ImageHeader header{{width, height}};
    read_metadata(file, end, header);
    return header;
}

void decode_webp(ImageFile& file, Image& image) {
    const std::string_view bytes = file.read(0, file.size());
    const WebPData data{bytes_of(bytes), bytes.size()};
    const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> demuxer(WebPDemux(&data), WebPDemuxDelete);
    WebPIterator frame{};
    if (!demuxer || !WebPDemuxGetFrame(demuxer.get(), 1, &frame)) throw file.damaged("bad WebP container");

    // A frame may cover only part of the canvas, whose rest stays black. The demuxer has checked that it fits.
    const int64_t row_bytes = 3 * image.size.width;
    const int64_t corner = frame.y_offset * row_bytes + 3 * frame.x_offset;
    const bool decoded = WebPDecodeRGBInto(frame.fragment.bytes, frame.fragment.size, image.rgb.data() + corner,
                                           image.rgb.size() - corner, row_bytes) != nullptr;
    WebPDemuxReleaseIterator(&frame);
    if (!decoded) throw file.damaged("bad WebP data");
}

}  // namespace titanite
