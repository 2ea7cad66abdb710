// JPEG through libjpeg-turbo. Its default settings are Pillow's, so the pixels are the same.
#include <algorithm>
#include <cstdio>  // jpeglib.h needs FILE

#include "data/media/image_formats.h"

extern "C" {
#include <jpeglib.h>
}

namespace titanite {
namespace {

using namespace std::string_view_literals;

// Encoders write about ten. Each is a pass over the whole picture, and takes only a few bytes of the file.
constexpr int most_scans = 500;

// libjpeg's state, connected to a file.
class Decompressor {
public:
    explicit Decompressor(ImageFile& file) : file_(file) {
        info.err = jpeg_std_error(&errors_);
        errors_.error_exit = fail;
        errors_.emit_message = [](j_common_ptr, int) {};  // like Pillow, accept what libjpeg only warns of
        info.client_data = this;
        jpeg_create_decompress(&info);
        info.src = &source_;
        info.progress = &progress_;
    }
    Decompressor(const Decompressor&) = delete;
    ~Decompressor() { jpeg_destroy_decompress(&info); }

    jpeg_decompress_struct info{};

private:
    static Decompressor& owner(void* client_data) { return *static_cast<Decompressor*>(client_data); }

    static void fail(j_common_ptr common) {
        char message[JMSG_LENGTH_MAX];
        common->err->format_message(common, message);
        throw owner(common->client_data).file_.damaged(message);
    }

    static void limit_scans(j_common_ptr common) {
        const Decompressor& self = owner(common->client_data);
        if (self.info.input_scan_number > most_scans) {
            throw self.file_.damaged(fmt::format("it has over {} scans", most_scans));
        }
    }

    // libjpeg's own sources answer the end of the file with grey pixels.
    static boolean refill(j_decompress_ptr state) {
        Decompressor& self = owner(state->client_data);
        const int64_t count = std::clamp<int64_t>(self.file_.size() - self.offset_, 1, self.piece());
        state->src->next_input_byte = reinterpret_cast<const JOCTET*>(self.file_.read(self.offset_, count).data());
        state->src->bytes_in_buffer = count;
        self.offset_ += count;
        return TRUE;
    }

    static void skip(j_decompress_ptr state, long count) {
        const auto buffered = std::min<long>(count, state->src->bytes_in_buffer);
        state->src->next_input_byte += buffered;
        state->src->bytes_in_buffer -= buffered;
        owner(state->client_data).offset_ += count - buffered;
    }

    // Little while in the header. After it all the rest, since the fast Huffman decoder wants a long run of input.
    int64_t piece() const { return info.input_scan_number == 0 ? 4096 : file_.size(); }

    ImageFile& file_;
    int64_t offset_ = 0;
    jpeg_error_mgr errors_{};
    jpeg_progress_mgr progress_{.progress_monitor = limit_scans};
    jpeg_source_mgr source_{.init_source = [](j_decompress_ptr) {},
                            .fill_input_buffer = refill,
                            .skip_input_data = skip,
                            .resync_to_restart = jpeg_resync_to_restart,
                            .term_source = [](j_decompress_ptr) {}};
};

// The inks are stored inverted, as Adobe's programs write them, so red is just stored C times stored K.
void cmyk_to_rgb(const std::vector<uint8_t>& cmyk, uint8_t* rgb) {
    for (size_t x = 0; x < cmyk.size() / 4; x++) {
        for (size_t c = 0; c < 3; c++) rgb[3 * x + c] = (cmyk[4 * x + c] * cmyk[4 * x + 3] + 127) / 255;
    }
}

}  // namespace

ImageHeader read_jpeg_header(ImageFile& file) {
    constexpr auto exif_prefix = "Exif\0\0"sv;
    constexpr auto xmp_prefix = "http://ns.adobe.com/xap/1.0/\0"sv;
    Decompressor jpeg(file);
    jpeg_save_markers(&jpeg.info, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&jpeg.info, TRUE);
    ImageHeader header{{jpeg.info.image_width, jpeg.info.image_height}};
    for (jpeg_saved_marker_ptr marker = jpeg.info.marker_list; marker != nullptr; marker = marker->next) {
        const std::string_view content(reinterpret_cast<const char*>(marker->data), marker->data_length);
        if (content.starts_with(exif_prefix)) header.exif += content.substr(exif_prefix.size());
        if (content.starts_with(xmp_prefix)) header.xmp = content;
    }
    return header;
}

void decode_jpeg(ImageFile& file, Image& image) {
    Decompressor jpeg(file);
    jpeg_read_header(&jpeg.info, TRUE);
    const bool is_cmyk = jpeg.info.num_components == 4;
    jpeg.info.out_color_space = is_cmyk ? JCS_CMYK : JCS_RGB;
    jpeg_start_decompress(&jpeg.info);
    std::vector<uint8_t> cmyk(is_cmyk ? 4 * image.size.width : 0);
    for (int64_t y = 0; y < image.size.height; y++) {
        uint8_t* rgb = image.rgb.data() + 3 * y * image.size.width;
        uint8_t* row = is_cmyk ? cmyk.data() : rgb;
        jpeg_read_scanlines(&jpeg.info, &row, 1);
        if (is_cmyk) cmyk_to_rgb(cmyk, rgb);
    }
}

}  // namespace titanite
