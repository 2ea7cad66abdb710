// TIFF through libtiff. A file of several pages gives its first.
#include <tiffio.h>

#include <algorithm>
#include <array>
#include <memory>

#include "data/media/image_formats.h"

namespace titanite {
namespace {

thread_local std::array<char, 1024> tiff_error;  // libtiff has one handler for all its files

class TiffReader {
public:
    explicit TiffReader(ImageFile& file) : file_(file) {
        [[maybe_unused]] static const bool quiet = [] {
            TIFFSetWarningHandler(nullptr);
            TIFFSetErrorHandler([](const char*, const char* format, va_list values) {
                vsnprintf(tiff_error.data(), tiff_error.size(), format, values);
            });
            return true;
        }();
        tiff_error[0] = '\0';
        tiff_.reset(TIFFClientOpen(
            "TIFF", "rm", this,
            [](thandle_t self, void* bytes, tmsize_t count) {
                return of(self).file_.read_on(of(self).offset_, bytes, count);
            },
            [](thandle_t, void*, tmsize_t) -> tmsize_t { return -1; }, seek, [](thandle_t) { return 0; },
            [](thandle_t self) -> toff_t { return of(self).file_.size(); }, nullptr, nullptr));
        if (!tiff_ || TIFFRGBAImageOK(tiff_.get(), tiff_error.data()) == 0) throw file.damaged(tiff_error.data());
        if (tag<uint16_t>(TIFFTAG_BITSPERSAMPLE) > 8 && tag<uint16_t>(TIFFTAG_SAMPLESPERPIXEL) < 3)
            throw InputError("{}: transformers would clip this grey TIFF at 255; convert it to 8 bits", file.name());
        const int64_t piece = TIFFIsTiled(tiff_.get()) != 0 ? TIFFTileSize(tiff_.get()) : TIFFStripSize(tiff_.get());
        if (piece > 8 * most_image_pixels) throw file.damaged("its tiles are too large");
    }

    template <class Number>
    Number tag(uint32_t name) const {
        Number value = 0;
        TIFFGetFieldDefaulted(tiff_.get(), name, &value);
        return value;
    }

    // Pillow drops alpha, where libtiff would multiply by it, and they round CMYK differently. So libtiff is told that
    // there is nothing to convert.
    void decode(Image& image) {
        uint16_t extra_count = 0;
        uint16_t* extras = nullptr;
        TIFFGetFieldDefaulted(tiff_.get(), TIFFTAG_EXTRASAMPLES, &extra_count, &extras);
        const bool premultiplied = extra_count > 0 && extras[0] == EXTRASAMPLE_ASSOCALPHA;
        const bool cmyk =
            tag<uint16_t>(TIFFTAG_PHOTOMETRIC) == PHOTOMETRIC_SEPARATED && tag<uint16_t>(TIFFTAG_SAMPLESPERPIXEL) == 4;
        const uint16_t as_is = EXTRASAMPLE_ASSOCALPHA;
        if (cmyk) TIFFSetField(tiff_.get(), TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_RGB);
        if (cmyk || extra_count == 1) TIFFSetField(tiff_.get(), TIFFTAG_EXTRASAMPLES, 1, &as_is);

        std::vector<uint32_t> pixels(image.rgb.size() / 3);
        if (TIFFReadRGBAImageOriented(tiff_.get(), image.size.width, image.size.height, pixels.data(),
                                      tag<uint16_t>(TIFFTAG_ORIENTATION), 1) == 0)
            throw file_.damaged(tiff_error.data());
        for (size_t i = 0; i < image.rgb.size(); i++) {
            const uint32_t value = pixels[i / 3] >> 8 * (i % 3) & 255, fourth = pixels[i / 3] >> 24;
            image.rgb[i] = cmyk             ? (255 - fourth) - (value * (255 - fourth) + 127) / 255
                           : !premultiplied ? value
                           : fourth == 0    ? 0
                                            : std::min(255U, value * 255 / fourth);
        }
    }

private:
    static TiffReader& of(thandle_t self) { return *static_cast<TiffReader*>(self); }

    static toff_t seek(thandle_t self, toff_t offset, int from) {
        TiffReader& reader = of(self);
        const toff_t place = offset + (from == SEEK_CUR ? reader.offset_ : from == SEEK_END ? reader.file_.size() : 0);
        reader.offset_ = static_cast<int64_t>(std::min<toff_t>(place, reader.file_.size()));
        return reader.offset_;
    }

    ImageFile& file_;
    int64_t offset_ = 0;
    std::unique_ptr<TIFF, void (*)(TIFF*)> tiff_{nullptr, TIFFClose};
};

}  // namespace

ImageHeader read_tiff_header(ImageFile& file) {
    const TiffReader reader(file);
    const auto side = [&](uint32_t name) { return std::min<int64_t>(reader.tag<uint32_t>(name), 1 << 30); };
    return {.size = {side(TIFFTAG_IMAGEWIDTH), side(TIFFTAG_IMAGELENGTH)},
            .orientation = reader.tag<uint16_t>(TIFFTAG_ORIENTATION)};
}

void decode_tiff(ImageFile& file, Image& image) { TiffReader(file).decode(image); }

}  // namespace titanite
