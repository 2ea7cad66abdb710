// GIF through giflib. An animation gives its first frame, and a transparent pixel its colour in the palette.
#include <gif_lib.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "data/media/image_formats.h"

namespace titanite {
namespace {

// Reads up to the first frame's pixels.
class GifReader {
public:
    explicit GifReader(ImageFile& file) : file_(file) {
        int error = 0;
        gif_.reset(DGifOpen(this, read, &error));
        if (!gif_) fail(error);
        for (GifRecordType record{}; record != IMAGE_DESC_RECORD_TYPE;) {
            check(DGifGetRecordType(gif_.get(), &record));
            if (record == TERMINATE_RECORD_TYPE) throw file.damaged("the GIF has no frame");
            if (record == EXTENSION_RECORD_TYPE) read_extension();
        }
        check(DGifGetImageDesc(gif_.get()));
        if (gif_->Image.Width == 0 || gif_->Image.Height == 0) throw file.damaged("the GIF's frame is empty");
    }

    // As in Pillow, the canvas grows to hold the frame.
    ImageSize size() const {
        const GifImageDesc& frame = gif_->Image;
        return {std::max(gif_->SWidth, frame.Left + frame.Width), std::max(gif_->SHeight, frame.Top + frame.Height)};
    }

    void decode(Image& image) {
        const GifImageDesc& frame = gif_->Image;
        std::vector<GifPixelType> indices(image.rgb.size() / 3, background_);
        const auto read_rows = [&](int first, int step) {
            for (int64_t y = first; y < frame.Height; y += step)
                check(DGifGetLine(gif_.get(), &indices[(frame.Top + y) * image.size.width + frame.Left], frame.Width));
        };
        read_rows(0, frame.Interlace ? 8 : 1);
        for (int step = 8; frame.Interlace && step > 1; step /= 2) read_rows(step / 2, step);

        const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif_->SColorMap;
        for (size_t i = 0; i < indices.size(); i++) {
            const GifPixelType index = indices[i];
            const GifColorType colour = palette == nullptr            ? GifColorType{index, index, index}
                                        : index < palette->ColorCount ? palette->Colors[index]
                                                                      : GifColorType{};
            std::memcpy(&image.rgb[3 * i], &colour, 3);
        }
    }

private:
    static int read(GifFileType* gif, GifByteType* bytes, int count) {
        GifReader& reader = *static_cast<GifReader*>(gif->UserData);
        return static_cast<int>(reader.file_.read_on(reader.offset_, bytes, count));
    }

    [[noreturn]] void fail(int error) const {
        const char* cause = GifErrorString(error);
        throw offset_ == file_.size() ? file_.cut_off() : file_.damaged(cause != nullptr ? cause : "bad GIF data");
    }
    void check(int status) const {
        if (status != GIF_OK) fail(gif_->Error);
    }

    void read_extension() {
        int code = 0;
        GifByteType* block = nullptr;
        check(DGifGetExtension(gif_.get(), &code, &block));
        GraphicsControlBlock control{};
        if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr &&
            DGifExtensionToGCB(block[0], block + 1, &control) == GIF_OK)
            background_ = std::max(control.TransparentColor, 0);
        while (block != nullptr) check(DGifGetExtensionNext(gif_.get(), &block));
    }

    ImageFile& file_;
    int64_t offset_ = 0;
    GifPixelType background_ = 0;  // round a frame that is smaller than the canvas
    std::unique_ptr<GifFileType, void (*)(GifFileType*)> gif_{nullptr,
                                                              [](GifFileType* gif) { DGifCloseFile(gif, nullptr); }};
};

}  // namespace

ImageHeader read_gif_header(ImageFile& file) { return {GifReader(file).size()}; }
void decode_gif(ImageFile& file, Image& image) { GifReader(file).decode(image); }

}  // namespace titanite
