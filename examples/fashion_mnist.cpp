// The demo's data: turns Fashion-MNIST into image chats, or draws one of its pictures in the terminal.
//
// Fashion-MNIST is 70,000 labelled pictures of clothing, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando
// Research, under the MIT licence. Debian's package dataset-fashion-mnist installs it.
#include <png.h>
#include <zlib.h>

#include <array>
#include <charconv>
#include <memory>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/files.h"

namespace titanite {
namespace {

constexpr const char* usage =
    "usage: fashion_mnist SOURCE_DIR OUT_DIR    writes train.jsonl, test.jsonl and images/\n"
    "       fashion_mnist SOURCE_DIR --show N   draws test picture N\n"
    "SOURCE_DIR holds the four .gz files, as /usr/share/datasets/fashion-mnist does.";

constexpr int side = 28;
constexpr std::array class_names{"T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
                                 "Sandal",      "Shirt",   "Sneaker",  "Bag",   "Ankle boot"};

struct Split {
    const char* name;
    const char* file_prefix;
    int count;  // taken from the start
};
constexpr Split train{"train", "train", 32000};
constexpr Split test{"test", "t10k", 1000};

struct Pictures {
    std::vector<uint8_t> pixels;  // (count, side, side)
    std::vector<uint8_t> labels;  // (count)

    const uint8_t* picture(int index) const { return &pixels[index * side * side]; }
    const char* class_name(int index) const { return class_names[labels[index]]; }
};

// An IDX file of bytes is 0, 0, 8, the number of dimensions, four bytes for the size of each, and then the values.
std::vector<uint8_t> read_idx(const fs::path& path, int dimensions, int count) {
    const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rb"), gzclose);
    if (!file) throw InputError("{}: cannot open it; install the package dataset-fashion-mnist", path.string());
    std::vector<uint8_t> header(4 + 4 * dimensions), values(count);
    const auto fill = [&](std::vector<uint8_t>& bytes) {
        return gzread(file.get(), bytes.data(), bytes.size()) == std::ssize(bytes);
    };
    if (!fill(header) || header[2] != 8 || header[3] != dimensions || !fill(values)) {
        throw InputError("{}: cut off, or not an IDX file; install dataset-fashion-mnist again", path.string());
    }
    return values;
}

Pictures read_pictures(const fs::path& source, Split split) {
    const fs::path images = source / fmt::format("{}-images-idx3-ubyte.gz", split.file_prefix);
    const fs::path labels = source / fmt::format("{}-labels-idx1-ubyte.gz", split.file_prefix);
    Pictures pictures{read_idx(images, 3, split.count * side * side), read_idx(labels, 1, split.count)};
    for (const uint8_t label : pictures.labels) {
        if (label < class_names.size()) continue;
        throw InputError("{}: there is no class {}; install dataset-fashion-mnist again", labels.string(), label);
    }
    return pictures;
}

void write_png(const fs::path& path, const uint8_t* pixels) {
    png_image image{.version = PNG_IMAGE_VERSION,
                    .width = side,
                    .height = side,
                    .format = PNG_FORMAT_GRAY,
                    .flags = PNG_IMAGE_FLAG_FAST};
    png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
    std::string bytes(size, '\0');
    EXPECT(png_image_write_to_memory(&image, bytes.data(), &size, 0, pixels, 0, nullptr));
    write_file(path, bytes.substr(0, size));
}

void write_chats(const fs::path& source, Split split, const fs::path& out) {
    const Pictures pictures = read_pictures(source, split);
    fs::create_directories(out / "images");
    std::string lines;
    for (int i = 0; i < split.count; i++) {
        const std::string image = fmt::format("images/{}-{}.png", split.name, i);
        write_png(out / image, pictures.picture(i));
        lines += fmt::format(R"({{"messages": [{{"role": "user", "content": [{{"type": "image", "image": "{}"}}, )"
                             R"({{"type": "text", "text": "What is this?"}}]}}, )"
                             R"({{"role": "assistant", "content": "{}"}}]}})"
                             "\n",
                             image, pictures.class_name(i));
    }
    write_file(out / fmt::format("{}.jsonl", split.name), lines);
}

int parse_index(std::string_view text) {
    int index = -1;
    const char* end = std::from_chars(text.begin(), text.end(), index).ptr;
    if (end != text.end() || index < 0 || index >= test.count) {
        throw InputError("--show takes a number from 0 to {}", test.count - 1);
    }
    return index;
}

// A character is about twice as tall as it is wide, so it stands for two pixels, one above the other.
void show(const Pictures& pictures, int index) {
    constexpr std::string_view shades = " .:-=+*#%@";
    const uint8_t* pixels = pictures.picture(index);
    for (int y = 0; y < side; y += 2) {
        std::string line;
        for (int x = 0; x < side; x++) {
            line += shades[(pixels[y * side + x] + pixels[(y + 1) * side + x]) * shades.size() / 512];
        }
        fmt::print("{}\n", line);
    }
    fmt::print("{}\n", pictures.class_name(index));
}

void run(const std::vector<std::string>& words) {
    if (words.size() == 3 && words[1] == "--show") {
        show(read_pictures(words[0], test), parse_index(words[2]));
    } else if (words.size() == 2 && !words[1].starts_with("-")) {
        for (const Split split : {train, test}) write_chats(words[0], split, words[1]);
    } else {
        throw InputError("{}", usage);
    }
}

}  // namespace
}  // namespace titanite

int main(int argc, char** argv) {
    try {
        titanite::run({argv + 1, argv + argc});
        return 0;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "%s\n", error.what());
        return dynamic_cast<const titanite::InputError*>(&error) != nullptr ? 2 : 1;
    }
}
