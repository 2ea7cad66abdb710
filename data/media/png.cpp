// PNG through libpng, converted to RGB as Pillow converts it: no gamma, and alpha dropped.
#include <png.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "data/media/image_formats.h"

namespace titanite {
namespace {

// libpng's state, connected to bytes in memory. `file` only words the errors.
class PngReader {
public:
    PngReader(const ImageFile& file, std::string_view bytes) : file_(file), rest_(bytes) {
        png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, [](png_structp, png_const_charp) {});
        info = png_create_info_struct(png);
        EXPECT(info != nullptr);
        png_set_read_fn(png, this, read);
    }
    PngReader(const PngReader&) = delete;
    ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }

    png_structp png = nullptr;
    png_infop info = nullptr;

private:
    static void fail(png_structp state, png_const_charp message) {
        throw static_cast<PngReader*>(png_get_error_ptr(state))->file_.damaged(message);
    }

    static void read(png_structp state, png_bytep out, size_t count) {
        PngReader& self = *static_cast<PngReader*>(png_get_io_ptr(state));
        if (count > self.rest_.size()) throw self.file_.cut_off();
        std::memcpy(out, self.rest_.data(), count);
        self.rest_.remove_prefix(count);
    }

    const ImageFile& file_;
    std::string_view rest_;
};

// ImageMagick keeps EXIF as text: an empty line, a name, a length, and then lines of hexadecimal.
std::string decode_raw_profile(std::string_view text) {
    for (int line = 0; line < 3; line++) text.remove_prefix(text.find('\n') + 1);
    std::string digits(text);
    std::erase(digits, '\n');
    std::string bytes;
    for (size_t i = 0; i + 1 < digits.size(); i += 2) {
        uint8_t byte = 0;
        std::from_chars(&digits[i], &digits[i + 2], byte, 16);
        bytes.push_back(static_cast<char>(byte));
    }
    return bytes;
}

// Whether a text chunk that starts so can hold an orientation.
constexpr std::string_view exif_keyword = "Raw profile type exif";
constexpr std::string_view xmp_keyword = "XML:com.adobe.xmp";
bool can_orient(std::string_view text) { return text.starts_with(exif_keyword) || text.starts_with(xmp_keyword); }

// The orientation may come after the pixels, and libpng gets there only by decoding them. So hop from chunk to chunk,
// and make a file for libpng that has only the chunks which matter, and ends where its pixels would start.
std::string gather_header(ImageFile& file, std::string& exif) {
    constexpr int64_t lead = 8, checksum = 4;  // a chunk: length and type, content, checksum
    std::string gathered(file.read(0, 8));
    for (int64_t offset = 8; offset + lead <= file.size();) {
        const std::string start(file.read(offset, lead));
        const std::string type = start.substr(4);
        const int64_t length = png_get_uint_32(reinterpret_cast<png_const_bytep>(start.data()));
        const bool is_chunk = std::all_of(type.begin(), type.end(), [](char c) { return c >= '0' && c <= 'z'; });
        if (!is_chunk || type == "IEND") break;
        if (offset + lead + length > file.size()) throw file.cut_off();
        if (type == "eXIf") exif = file.read(offset + lead, length);
        const bool is_text = type == "tEXt" || type == "zTXt" || type == "iTXt";
        if (type == "IHDR" || type == "PLTE" ||
            (is_text && can_orient(file.read(offset + lead, std::min<int64_t>(length, 32))))) {
            gathered += file.read(offset, lead + length + checksum);
        }
        offset += lead + length + checksum;
    }
    return gathered.append("\0\0\0\0IDAT", lead);
}

// Pillow does not scale 16-bit grey: it clips it at 255. The model is served through Pillow, so it must learn from
// that.
void clip_grey(png_structp, png_row_infop row, png_bytep data) {
    for (int64_t i = 0; i < 3 * int64_t{row->width}; i++) data[i] = data[2 * i] == 0 ? data[2 * i + 1] : 255;
}

}  // namespace

ImageHeader read_png_header(ImageFile& file) {
    ImageHeader header;
    const std::string gathered = gather_header(file, header.exif);
    const PngReader reader(file, gathered);
    png_set_user_limits(reader.png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // ours has the clearer message
    png_read_info(reader.png, reader.info);
    header.size = {png_get_image_width(reader.png, reader.info), png_get_image_height(reader.png, reader.info)};

    png_textp texts = nullptr;
    const int count = png_get_text(reader.png, reader.info, &texts, nullptr);
    for (int i = 0; i < count; i++) {
        if (texts[i].key == exif_keyword && header.exif.empty()) header.exif = decode_raw_profile(texts[i].text);
        if (texts[i].key == xmp_keyword) header.xmp = texts[i].text;
    }
    return header;
}

void decode_png(ImageFile& file, Image& image) {
    const PngReader reader(file, file.read(0, file.size()));
    png_structp png = reader.png;
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);  // skip all that is not pixels,
    png_set_chunk_malloc_max(png, 0);                                       // however long
    png_read_info(png, reader.info);

    png_set_expand(png);  // palettes, and grey of 1, 2 or 4 bits
    png_set_gray_to_rgb(png);
    png_set_strip_alpha(png);
    if (png_get_color_type(png, reader.info) == PNG_COLOR_TYPE_GRAY && png_get_bit_depth(png, reader.info) == 16) {
        png_set_read_user_transform_fn(png, clip_grey);
        png_set_user_transform_info(png, nullptr, 8, 3);
    } else {
        png_set_strip_16(png);
    }
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, reader.info);

    const size_t row_bytes = 3 * image.size.width;
    EXPECT(png_get_rowbytes(png, reader.info) == row_bytes);
    for (int pass = 0; pass < passes; pass++) {
        for (int64_t y = 0; y < image.size.height; y++) png_read_row(png, &image.rgb[y * row_bytes], nullptr);
    }
}

std::string encode_png(const Image& image) {
    png_image png{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(image.size.width),
                  .height = static_cast<png_uint_32>(image.size.height),
                  .format = PNG_FORMAT_RGB};
    png_alloc_size_t size = 2 * image.rgb.size() + 4096;  // more than it can take
    std::string bytes(size, 0);
    EXPECT(png_image_write_to_memory(&png, bytes.data(), &size, 0, image.rgb.data(), 0, nullptr) != 0);
    bytes.resize(size);
    return bytes;
}

}  // namespace titanite
