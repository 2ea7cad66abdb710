// Decoding, against checksums of Pillow's pixels, and what happens to files that cannot be used.
#include "data/media/image.h"

#include <zlib.h>

#include "core/json.h"
#include "tests/support/scratch.h"

namespace titanite::test {
namespace {

using namespace std::string_literals;

std::string image_bytes(const std::string& name) { return read_file(fixture("images") / name); }

// What reading a file with this content says.
template <class Read>
std::string error_of(Read read, const std::string& content) {
    const Scratch scratch;
    int64_t bytes_read = 0;
    return input_error([&] { read(scratch.write("picture.jpg", content), bytes_read); });
}

TEST_CASE("image: every kind of file and orientation gives Pillow's pixels") {
    const Json expected = read_json(fixture("images/expected.json"))["pixels"];
    REQUIRE(expected.size() > 50);
    for (const auto& entry : expected.items()) {
        INFO(entry.key());
        const fs::path path = fixture("images") / entry.key();
        const ImageSize size{entry.value()["width"], entry.value()["height"]};
        int64_t bytes_read = 0;
        const Image image = read_image(path, bytes_read);
        CHECK(bytes_read == fs::file_size(path));
        CHECK(image.size == size);
        CHECK(read_image_size(path, bytes_read) == size);
        CHECK(crc32(0, image.rgb.data(), image.rgb.size()) == entry.value()["crc32"].get<uint32_t>());
    }
}

TEST_CASE("image: measuring skips what it does not need") {
    const Scratch scratch;
    const std::string comment = "\xff\xfe\xff\xff" + std::string(0xffff - 2, 'x');
    const fs::path path = scratch.write("long.jpg", image_bytes("exif-6.jpg").insert(2, comment + comment));
    int64_t bytes_read = 0;
    CHECK(read_image_size(path, bytes_read) == ImageSize{5, 7});
    CHECK(bytes_read < 10'000);
    CHECK(read_image(path, bytes_read).rgb == read_image(fixture("images/exif-6.jpg"), bytes_read).rgb);
}

TEST_CASE("image: a file that is cut off anywhere in its pixels is an error") {
    for (const std::string name : {"444.jpg", "progressive.jpg", "rgb-8.png", "lossy.webp", "animated.webp"}) {
        const std::string whole = image_bytes(name);
        for (size_t size = 12; size + 12 < whole.size(); size += 29) {
            INFO(name, " cut to ", size);
            check_mentions(error_of(read_image, whole.substr(0, size)), {"picture.jpg", "the image"});
        }
        check_mentions(error_of(read_image, whole.substr(0, whole.size() - 40)), {"cut off"});
    }
}

TEST_CASE("image: so is half of a GIF, a BMP or a TIFF") {
    for (const std::string name : {"interlaced.gif", "rgb.bmp", "palette.bmp", "rgb.tiff", "cmyk.tiff"}) {
        INFO(name);
        const std::string whole = image_bytes(name);
        for (const size_t size : {size_t{12}, whole.size() / 2})
            check_mentions(error_of(read_image, whole.substr(0, size)), {"picture.jpg", "the image"});
    }
}

TEST_CASE("image: damage is an error") {
    const auto overwrite = [](const std::string& name, const std::string& mark, size_t distance) {
        std::string bytes = image_bytes(name);
        return bytes.replace(bytes.find(mark) + distance, 4, "\xfe\xfe\xfe\xfe");
    };
    for (const std::string& bytes : {overwrite("444.jpg", "\xff\xc4", 5), overwrite("rgb-8.png", "IDAT", 100),
                                     overwrite("lossy.webp", "VP8 ", 11), overwrite("animated.webp", "VP8 ", 11)}) {
        check_mentions(error_of(read_image, bytes), {"picture.jpg", "cannot decode"});
    }
}

TEST_CASE("image: other formats are refused by name, whatever the file is called") {
    const std::pair<std::string, std::string> files[] = {
        {"%PDF", "PDF"}, {"\0\0\0\30ftypheic"s, "HEIC"}, {"<!DOCTYPE html>", "HTML"}, {"hello", "not a JPEG"}};
    for (const auto& file : files) {
        check_mentions(error_of(read_image_size, file.first), {"picture.jpg", file.second, "convert"});
    }
    check_mentions(error_of(read_image_size, ""), {"empty"});
    check_mentions(error_of(read_image_size, "version https://git-lfs.github.com/spec/v1"), {"git lfs pull"});
}

TEST_CASE("image: the limit on pixels is enforced from the header") {
    std::string bytes = image_bytes("444.jpg");
    bytes.replace(bytes.find("\xff\xc0") + 5, 4, "\xea\x60\xea\x60");
    check_mentions(error_of(read_image_size, bytes), {"60000 x 60000", "limit"});
    check_mentions(error_of(read_image, bytes), {"60000 x 60000", "limit"});
}

TEST_CASE("image: a JPEG cannot ask for endless passes") {
    std::string bytes = image_bytes("progressive.jpg");
    const size_t last = bytes.rfind("\xff\xda");
    const std::string scan = bytes.substr(last, bytes.size() - 2 - last);
    for (int i = 0; i < 600; i++) bytes.insert(last, scan);
    check_mentions(error_of(read_image, bytes), {"over 500 scans"});
}

}  // namespace
}  // namespace titanite::test
