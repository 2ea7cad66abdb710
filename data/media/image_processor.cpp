#include "data/media/image_processor.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/json.h"
#include "data/media/resize.h"

namespace titanite {
namespace {

constexpr const char* image_key = "image_processor";

// A limit has two spellings: `key`, or else `edge` inside "size". Despite its name that is an area too.
struct LimitKeys {
    const char* key;
    const char* edge;
    const char* flag;
    int64_t fallback;
};

// Here and below, a missing setting has the default of transformers' Qwen2VLImageProcessor.
constexpr LimitKeys min_keys{"min_pixels", "shortest_edge", "--min-pixels", 56 * 56};
constexpr LimitKeys max_keys{"max_pixels", "longest_edge", "--max-pixels", 28 * 28 * 1280};

struct Limit {
    int64_t pixels;
    std::string place;
};

// The published models' settings, for patches of this shape.
Json usual_settings(const ImageProcessor& shape) {
    return {{"size", {{min_keys.edge, shape.min_pixels}, {max_keys.edge, shape.max_pixels}}},
            {"patch_size", shape.patch},
            {"temporal_patch_size", shape.frames},
            {"merge_size", shape.merge},
            {"image_mean", {0.5, 0.5, 0.5}},
            {"image_std", {0.5, 0.5, 0.5}},
            {"processor_class", "Qwen3VLProcessor"},
            {"image_processor_type", "Qwen2VLImageProcessorFast"}};
}

void refuse_unimplemented(const JsonConfig& settings) {
    const auto type = settings.get<std::string>("image_processor_type", "Qwen");
    if (!type.starts_with("Qwen")) {
        throw InputError("{} is {:.60}, but only Qwen2VLImageProcessor is implemented; use the model's own file",
                         settings.place("image_processor_type"), Json(type).dump());
    }
    if (!settings.get<bool>("do_resize", true)) {
        throw InputError("{} is false, which is not implemented; set it to true", settings.place("do_resize"));
    }
    constexpr int64_t bicubic = 3;
    if (const auto filter = settings.get<int64_t>("resample", bicubic); filter != bicubic) {
        throw InputError("{} is {}, but only bicubic is implemented; set it to 3", settings.place("resample"), filter);
    }
}

Limit read_limit(const JsonConfig& settings, const LimitKeys& keys) {
    if (settings.has(keys.key) || !settings.has("size")) {
        return {settings.get<int64_t>(keys.key, keys.fallback), settings.place(keys.key)};
    }
    const JsonConfig size = settings.child("size");
    return {size.get<int64_t>(keys.edge), size.place(keys.edge)};
}

Limit choose_limit(const JsonConfig& settings, const LimitKeys& keys, std::optional<int64_t> flag) {
    Limit limit = read_limit(settings, keys);
    if (flag) limit = {*flag, keys.flag};
    if (limit.pixels < 1) throw InputError("{} must be 1 or more, not {}", limit.place, limit.pixels);
    return limit;
}

void write_limit(Json& settings, const LimitKeys& keys, int64_t pixels) {
    const auto has = [](const Json& object, const char* key) { return object.contains(key) && !object[key].is_null(); };
    const bool has_size = settings.contains("size") && settings["size"].is_object();
    if (has(settings, keys.key) || !has_size) settings[keys.key] = pixels;
    if (!has_size) return;
    for (const char* key : {keys.key, keys.edge}) {
        if (has(settings["size"], key)) settings["size"][key] = pixels;
    }
}

// One number for each channel, or one for all.
std::vector<double> read_channels(const JsonConfig& settings, const std::string& key, std::vector<double> fallback) {
    if (!settings.has(key)) return fallback;
    auto values = settings.json()[key].is_number() ? std::vector{settings.get<double>(key)}
                                                   : settings.get<std::vector<double>>(key);
    if (values.size() == 1) return {values[0], values[0], values[0]};
    if (values.size() != 3) throw InputError("{} must have 3 numbers, not {}", settings.place(key), values.size());
    return values;
}

void read_normalisation(const JsonConfig& settings, ImageProcessor& processor) {
    const double rescale = settings.get<bool>("do_rescale", true) ? settings.get("rescale_factor", 1.0 / 255) : 1;
    std::vector<double> mean{0, 0, 0}, deviation{1, 1, 1};
    if (settings.get<bool>("do_normalize", true)) {
        mean = read_channels(settings, "image_mean", {0.48145466, 0.4578275, 0.40821073});
        deviation = read_channels(settings, "image_std", {0.26862954, 0.26130258, 0.27577711});
    }
    for (int c = 0; c < 3; c++) {
        if (deviation[c] == 0) throw InputError("{} must not hold 0, since it divides", settings.place("image_std"));
        processor.scale[c] = rescale / deviation[c];
        processor.shift[c] = -mean[c] / deviation[c];
    }
}

// From the image's (y, x, channel) to the patch's (channel, frame, y, x).
void write_patch(const uint8_t* corner, int64_t row_bytes, auto side, int64_t first_frame, int64_t frames,
                 uint8_t* out) {
    const int64_t area = side * side;
    const int64_t channel = frames * area;
    out += first_frame * area;
    for (int64_t y = 0; y < side; y++) {
        const uint8_t* row = corner + y * row_bytes;
        uint8_t* red = out + y * side;
#pragma omp simd
        for (int64_t x = 0; x < int64_t{side}; x++) {
            red[x] = row[3 * x];
            red[channel + x] = row[3 * x + 1];
            red[2 * channel + x] = row[3 * x + 2];
        }
    }
    for (int64_t c = 0; c < 3; c++, out += channel) {
        for (int64_t frame = 1; frame < frames - first_frame; frame++) std::memcpy(out + frame * area, out, area);
    }
}

}  // namespace

std::optional<JsonConfig> find_processor_settings(const fs::path& folder, const char* nested_key,
                                                  std::initializer_list<const char*> files) {
    if (fs::exists(folder / nested_file)) {
        const JsonConfig processor(folder / nested_file);
        if (processor.has(nested_key)) return processor.child(nested_key);
    }
    for (const char* name : files) {
        if (fs::exists(folder / name)) return JsonConfig(folder / name);
    }
    return std::nullopt;
}

ImageProcessor ImageProcessor::load(const fs::path& model_folder, const PixelLimits& limits,
                                    const std::optional<ImageProcessor>& fallback) {
    const std::optional<JsonConfig> found = find_processor_settings(model_folder, image_key, {image_file});
    if (!found && !fallback) {
        throw InputError("{}: there is no {}, and no {} in {}; copy it from the model that this one was made from",
                         model_folder.string(), image_file, image_key, nested_file);
    }
    return read(found ? *found : JsonConfig(usual_settings(*fallback), "the default "), limits);
}

ImageProcessor ImageProcessor::read(const JsonConfig& settings, const PixelLimits& limits) {
    refuse_unimplemented(settings);
    Limit least = choose_limit(settings, min_keys, limits.min_pixels);
    Limit most = choose_limit(settings, max_keys, limits.max_pixels);
    // A flag moves the file's other limit out of its way. Enlarging rounds up, so the minimum goes well below.
    if (limits.max_pixels && !limits.min_pixels && least.pixels > most.pixels) least.pixels = (most.pixels + 3) / 4;
    if (limits.min_pixels && !limits.max_pixels) most.pixels = std::max(least.pixels, most.pixels);
    if (least.pixels > most_image_pixels) {
        throw InputError("{} is {}, over the limit of {} pixels in an image; lower it", least.place, least.pixels,
                         most_image_pixels);
    }
    if (least.pixels > most.pixels) {
        throw InputError("{} is {}, more than {}, which is {}; add --min-pixels {} or raise --max-pixels", least.place,
                         least.pixels, most.place, most.pixels, most.pixels);
    }
    ImageProcessor processor{.patch = settings.count("patch_size", 256, 14),
                             .merge = settings.count("merge_size", 16, 2),
                             .frames = settings.count("temporal_patch_size", 16, 2),
                             .min_pixels = least.pixels,
                             .max_pixels = most.pixels};
    read_normalisation(settings, processor);
    return processor;
}

void ImageProcessor::save_limits(const fs::path& model_folder) const {
    const std::optional<JsonConfig> saved = find_processor_settings(model_folder, image_key, {image_file});
    if (!saved) return write_json(model_folder / image_file, usual_settings(*this));
    if (read_limit(*saved, min_keys).pixels == min_pixels && read_limit(*saved, max_keys).pixels == max_pixels) return;
    for (const std::string name : {nested_file, image_file}) {
        if (!fs::exists(model_folder / name)) continue;
        Json document = read_json(model_folder / name);
        Json& settings = name == nested_file ? document[image_key] : document;
        if (!settings.is_object()) continue;
        write_limit(settings, min_keys, min_pixels);
        write_limit(settings, max_keys, max_pixels);
        write_json(model_folder / name, document);
    }
}

Grid ImageProcessor::grid_for(ImageSize size) const {
    if (std::max(size.width, size.height) > most_elongated * std::min(size.width, size.height)) {
        throw InputError("the image is {} x {}, and one side may be at most {} times the other; crop or pad it",
                         size.width, size.height, most_elongated);
    }
    return smart_resize(size.height, size.width, min_pixels, max_pixels);
}

// Rows and columns are counted in tokens. The arithmetic is in transformers' order, since a last bit can decide a row.
Grid ImageProcessor::smart_resize(double height, double width, double least, double most, double count,
                                  double rounded_count) const {
    const double side = patch * merge;
    double rows = std::nearbyint(height / side), columns = std::nearbyint(width / side);  // ties go to even
    const double area = rounded_count * rows * columns * side * side;
    if (area > most) {
        const double shrink = std::sqrt(count * height * width / most);
        rows = std::floor(height / shrink / side);
        columns = std::floor(width / shrink / side);
    } else if (area < least) {
        const double grow = std::sqrt(least / (count * height * width));
        rows = std::ceil(height * grow / side);
        columns = std::ceil(width * grow / side);
    }
    return {std::max<int64_t>(rows, 1) * merge, std::max<int64_t>(columns, 1) * merge};
}

void ImageProcessor::write_patches(const Image& image, Grid grid, std::span<uint8_t> out, int64_t first_frame) const {
    EXPECT(std::ssize(out) == grid.patches() * patch_bytes() && grid.rows % merge == 0 && grid.columns % merge == 0);
    const ImageSize size{grid.columns * patch, grid.rows * patch};
    const Image resized = size == image.size ? Image{} : resize(image, size);
    const uint8_t* pixels = (size == image.size ? image : resized).rgb.data();
    const int64_t row_bytes = 3 * size.width;
    // A side that the compiler knows turns a patch's row into a few shuffles.
    constexpr std::integral_constant<int64_t, 16> published_side;
    uint8_t* next = out.data();
    for (int64_t top = 0; top < grid.rows; top += merge) {
        for (int64_t left = 0; left < grid.columns; left += merge) {
            for (int64_t i = 0; i < merge * merge; i++, next += patch_bytes()) {
                const int64_t row = top + i / merge, column = left + i % merge;
                const uint8_t* corner = pixels + patch * (row * row_bytes + 3 * column);
                if (patch == published_side) {
                    write_patch(corner, row_bytes, published_side, first_frame, frames, next);
                } else {
                    write_patch(corner, row_bytes, patch, first_frame, frames, next);
                }
            }
        }
    }
}

}  // namespace titanite
