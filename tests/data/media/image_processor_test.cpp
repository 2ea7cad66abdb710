// Sizes and patches against transformers', and reading and updating the processor's files.
#include "data/media/image_processor.h"

#include <zlib.h>

#include "core/json.h"
#include "tests/support/scratch.h"

namespace titanite::test {
namespace {

ImageProcessor load(const std::string& settings, const PixelLimits& limits = {}) {
    const Scratch scratch;
    scratch.write("preprocessor_config.json", settings);
    return ImageProcessor::load(scratch.path(), limits);
}

TEST_CASE("image processor: patches equal transformers' to the bit") {
    int64_t bytes_read = 0;
    const Image image = read_image(fixture("images/photo.jpg"), bytes_read);
    const Json cases = read_json(fixture("images/expected.json"))["patches"];
    REQUIRE(!cases.empty());
    for (const Json& expected : cases) {
        INFO(expected.dump());
        const ImageProcessor processor{4, 2, 2, expected["min_pixels"], expected["max_pixels"]};
        const Grid grid = processor.grid_for(image.size);
        REQUIRE(grid == Grid{expected["rows"], expected["columns"]});
        std::vector<uint8_t> patches(grid.patches() * processor.patch_bytes());
        processor.write_patches(image, grid, patches);
        CHECK(crc32(0, patches.data(), patches.size()) == expected["crc32"].get<uint32_t>());
    }
}

TEST_CASE("image processor: sizes round to even, and strips are refused") {
    const ImageProcessor processor{16, 2, 2, 1024, 65536};
    CHECK(processor.grid_for({80, 112}) == Grid{8, 4});  // 2.5 and 3.5 tokens
    CHECK(processor.grid_for({1, 1}) == Grid{2, 2});
    CHECK(processor.grid_for({20000, 100}) == Grid{2, 226});
    check_mentions(input_error([&] { processor.grid_for({1, 201}); }), {"1 x 201", "200"});
}

TEST_CASE("image processor: limits come from the flags, then min_pixels and max_pixels, then size") {
    const std::string settings = R"({"size": {"shortest_edge": 100, "longest_edge": 900}, "max_pixels": 800})";
    CHECK(load(settings).min_pixels == 100);
    CHECK(load(settings).max_pixels == 800);
    CHECK(load(settings, {.min_pixels = 7}).min_pixels == 7);
    CHECK(load(settings, {.max_pixels = 5000}).max_pixels == 5000);
}

TEST_CASE("image processor: rescaling and normalising are honoured") {
    const ImageProcessor both = load(R"({"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5, "rescale_factor": 0.25})");
    CHECK(both.scale == std::array{0.5f, 0.5f, 0.5f});
    CHECK(both.shift == std::array{-0.2f, -0.4f, -0.6f});
    CHECK(load(R"({"image_std": 0.5, "do_rescale": false})").scale[1] == 2);
    const ImageProcessor rescaled = load(R"({"image_mean": 0.5, "image_std": 0.5, "do_normalize": false})");
    CHECK(rescaled.scale[2] == 1.0f / 255);
    CHECK(rescaled.shift[2] == 0);
}

TEST_CASE("image processor: what cannot be followed is refused by name") {
    const std::pair<std::string, std::string> cases[] = {
        {"resample", "2"},          {"do_resize", "false"},
        {"patch_size", "0"},        {"image_mean", "[1, 2]"},
        {"image_std", "[1, 0, 1]"}, {"size", R"({"height": 224, "width": 224})"},
        {"min_pixels", "-1"},       {"image_processor_type", R"("CLIPImageProcessor")"}};
    for (const auto& setting : cases) {
        const std::string text = fmt::format(R"({{"{}": {}}})", setting.first, setting.second);
        check_mentions(input_error([&] { load(text); }), {"preprocessor_config.json: " + setting.first});
    }
    check_mentions(input_error([] { load("{}", {900, 800}); }), {"--min-pixels 800"});
    CHECK(load(R"({"min_pixels": 900})", {.max_pixels = 800}).min_pixels == 200);
    check_mentions(input_error([] { load("{}", {1'000'000'000, 2'000'000'000}); }), {"--min-pixels", "limit"});
    check_mentions(input_error([] { ImageProcessor::load(fixture("qwen3/model"), {}); }), {"preprocessor_config.json"});
}

TEST_CASE("image processor: saving updates every place that holds the limits, and only if they changed") {
    const Scratch scratch;
    const std::string nested = R"({"image_processor": {"size": {"longest_edge": 900, "shortest_edge": 100}},
                                   "video_processor": {"size": {"longest_edge": 900}}})";
    const std::string plain =
        R"({"max_pixels": 7, "min_pixels": null, "size": {"shortest_edge": 1, "longest_edge": 2}})";
    const fs::path nested_file = scratch.write("processor_config.json", nested);
    const fs::path plain_file = scratch.write("preprocessor_config.json", plain);

    ImageProcessor::load(scratch.path(), {.max_pixels = 900}).save_limits(scratch.path());
    CHECK(read_file(nested_file) == nested);
    CHECK(read_file(plain_file) == plain);

    ImageProcessor::load(scratch.path(), {.max_pixels = 500}).save_limits(scratch.path());
    CHECK(read_json(nested_file).dump() == R"({"image_processor":{"size":{"longest_edge":500,"shortest_edge":100}},)"
                                           R"("video_processor":{"size":{"longest_edge":900}}})");
    CHECK(read_json(plain_file).dump() ==
          R"({"max_pixels":500,"min_pixels":null,"size":{"shortest_edge":100,"longest_edge":500}})");
}

}  // namespace
}  // namespace titanite::test
