// Tells the formats apart, enforces the limits, and turns the picture upright.
#include "data/media/image.h"

#include <libexif/exif-data.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>

#include "data/media/image_formats.h"
#include "data/media/media_file.h"

namespace titanite {
namespace {

using namespace std::string_view_literals;

constexpr int64_t largest_file = int64_t{2} << 30;
constexpr int64_t header_read_ahead = 4096;

struct Format {
    ImageHeader (*read_header)(ImageFile&);
    void (*decode)(ImageFile&, Image&);
};

struct ImageSignature {
    size_t offset;
    std::string_view bytes;
    const char* name;
};

constexpr ImageSignature unsupported_formats[] = {
    {4, "ftypavi", "AVIF"},     {4, "ftyphe", "HEIC"},    {4, "ftypmif1", "HEIC"},
    {4, "ftyp", "video"},       {4, "jP  ", "JPEG 2000"}, {4, "JXL ", "JPEG XL"},
    {0, "\xff\x0a", "JPEG XL"}, {0, "%PDF", "PDF"},       {0, "<", "HTML or SVG"},
};

Format format_of(ImageFile& file) {
    if (file.size() == 0) throw InputError("{}: the file is empty; copy or download it again", file.name());
    const std::string_view start = file.read(0, std::min<int64_t>(file.size(), 32));
    const auto has = [&](size_t offset, std::string_view bytes) {
        return offset <= start.size() && start.substr(offset).starts_with(bytes);
    };
    if (has(0, "\xff\xd8\xff")) return {read_jpeg_header, decode_jpeg};
    if (has(0, "\x89PNG\r\n\x1a\n")) return {read_png_header, decode_png};
    if (has(0, "RIFF") && has(8, "WEBP")) return {read_webp_header, decode_webp};
    if (has(0, "GIF8")) return {read_gif_header, decode_gif};
    if (has(0, "BM")) return {read_bmp_header, decode_bmp};
    if (has(0, "II*\0"sv) || has(0, "MM\0*"sv) || has(0, "II+\0"sv)) return {read_tiff_header, decode_tiff};
    if (has(0, "version https://git-lfs")) {
        throw InputError("{}: this is a Git LFS pointer, not the image; run `git lfs pull`", file.name());
    }
    for (const ImageSignature& format : unsupported_formats) {
        if (!has(format.offset, format.bytes)) continue;
        throw InputError("{}: {} files are not supported; convert it to JPEG, PNG or WebP", file.name(), format.name);
    }
    throw InputError("{}: not a JPEG, PNG, WebP, GIF, BMP or TIFF image; convert it to one of those", file.name());
}

ImageHeader read_header(ImageFile& file, Format format) {
    ImageHeader header = format.read_header(file);
    if (header.size.width * header.size.height > most_image_pixels) {
        throw InputError("{}: {} x {} is over the limit of {} pixels; scale it down", file.name(), header.size.width,
                         header.size.height, most_image_pixels);
    }
    return header;
}

std::optional<int64_t> exif_orientation(std::string_view exif) {
    // libexif wants this prefix exactly once. PNG and WebP files come both with and without it.
    constexpr auto prefix = "Exif\0\0"sv;
    while (exif.starts_with(prefix)) exif.remove_prefix(prefix.size());
    if (exif.empty()) return {};
    const std::string block = std::string(prefix).append(exif);

    const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(exif_data_new(), exif_data_unref);
    EXPECT(data != nullptr);
    exif_data_unset_option(data.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);  // or it invents missing tags
    exif_data_load_data(data.get(), reinterpret_cast<const uint8_t*>(block.data()), block.size());
    const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
    if (entry == nullptr || entry->components == 0) return {};
    const ExifByteOrder order = exif_data_get_byte_order(data.get());
    if (entry->format == EXIF_FORMAT_SHORT || entry->format == EXIF_FORMAT_SSHORT) {
        return exif_get_short(entry->data, order);
    }
    if (entry->format == EXIF_FORMAT_LONG || entry->format == EXIF_FORMAT_SLONG) {
        return exif_get_long(entry->data, order);
    }
    return {};
}

std::optional<int64_t> xmp_orientation(std::string_view xmp) {
    for (const auto lead : {"tiff:Orientation=\""sv, "tiff:Orientation>"sv}) {
        const size_t found = xmp.find(lead);
        if (found != xmp.npos && found + lead.size() < xmp.size()) return xmp[found + lead.size()] - '0';
    }
    return {};
}

// How to walk the stored picture so as to see it upright.
struct Orientation {
    bool from_right = false;
    bool from_bottom = false;
    bool by_columns = false;

    bool operator==(const Orientation&) const = default;
    ImageSize upright(ImageSize stored) const { return by_columns ? ImageSize{stored.height, stored.width} : stored; }
};

// As in Pillow, XMP counts only where EXIF is silent, and a code outside 1 to 8 means upright.
Orientation orientation_of(const ImageHeader& header) {
    const int64_t code =
        header.orientation.value_or(exif_orientation(header.exif).value_or(xmp_orientation(header.xmp).value_or(1)));
    return {.from_right = code == 2 || code == 3 || code == 7 || code == 8,
            .from_bottom = code == 3 || code == 4 || code == 6 || code == 7,
            .by_columns = code >= 5 && code <= 8};
}

Image turn_upright(const Image& stored, Orientation orientation) {
    const int64_t row_bytes = 3 * stored.size.width;
    const uint8_t* corner = stored.rgb.data() + (orientation.from_right ? row_bytes - 3 : 0) +
                            (orientation.from_bottom ? (stored.size.height - 1) * row_bytes : 0);
    int64_t x_step = orientation.from_right ? -3 : 3;
    int64_t y_step = orientation.from_bottom ? -row_bytes : row_bytes;
    if (orientation.by_columns) std::swap(x_step, y_step);

    const ImageSize size = orientation.upright(stored.size);
    Image image{size, std::vector<uint8_t>(stored.rgb.size())};
    uint8_t* out = image.rgb.data();
    constexpr int64_t strip = 128;  // narrow enough that a walk down columns stays in the cache
    for (int64_t left = 0; left < size.width; left += strip) {
        const int64_t right = std::min(left + strip, size.width);
        for (int64_t y = 0; y < size.height; y++) {
            for (int64_t x = left; x < right; x++) {
                std::memcpy(out + 3 * (y * size.width + x), corner + y * y_step + x * x_step, 3);
            }
        }
    }
    return image;
}

}  // namespace

ImageFile::ImageFile(Media source, int64_t read_ahead, int64_t& bytes_read)
    : source_(std::move(source)),
      file_(source_.bytes ? std::nullopt : std::optional(open_media_file(source_.path))),
      size_(file_ ? file_->size() : std::ssize(*source_.bytes)),
      read_ahead_(read_ahead),
      bytes_read_(bytes_read) {
    if (size_ > largest_file) {
        throw InputError("{}: over the limit of {} GiB for an image; scale it down", name(), largest_file >> 30);
    }
}

std::string_view ImageFile::read(int64_t offset, int64_t count) {
    if (offset + count > size_) throw cut_off();
    if (!file_) return std::string_view(*source_.bytes).substr(offset, count);
    if (offset < window_offset_ || offset + count > window_offset_ + std::ssize(window_)) {
        window_offset_ = offset;
        window_.resize(std::min(std::max(count, read_ahead_), size_ - offset));
        file_->read(offset, window_.data(), std::ssize(window_));
        bytes_read_ += std::ssize(window_);
    }
    return std::string_view(window_).substr(offset - window_offset_, count);
}

int64_t ImageFile::read_on(int64_t& offset, void* bytes, int64_t count) {
    count = std::min(count, size_ - offset);
    read(std::exchange(offset, offset + count), count).copy(static_cast<char*>(bytes), count);
    return count;
}

InputError ImageFile::cut_off() const {
    return InputError("{}: the image is cut off after {} bytes; copy or download it again", name(), size_);
}

InputError ImageFile::damaged(std::string_view cause) const {
    return InputError("{}: cannot decode the image ({}); replace it or save it again", name(), cause);
}

ImageSize read_image_size(const Media& source, int64_t& bytes_read) {
    ImageFile file(source, header_read_ahead, bytes_read);
    const ImageHeader header = read_header(file, format_of(file));
    return orientation_of(header).upright(header.size);
}

Image read_image(const Media& source, int64_t& bytes_read) {
    ImageFile file(source, largest_file, bytes_read);
    const Format format = format_of(file);
    const ImageHeader header = read_header(file, format);
    Image image{header.size, std::vector<uint8_t>(3 * header.size.width * header.size.height)};
    format.decode(file, image);
    const Orientation orientation = orientation_of(header);
    if (orientation == Orientation{}) return image;
    return turn_upright(image, orientation);
}

}  // namespace titanite
