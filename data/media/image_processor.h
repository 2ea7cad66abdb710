// From an image to the vision tower's input: choose a size, resize, and cut into patches.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "core/batch_plan.h"
#include "data/media/image.h"

namespace titanite {

class JsonConfig;

constexpr int64_t most_elongated = 200;  // one side over the other

// transformers 5 nests each processor's settings in one file. Earlier versions gave each a file of its own.
constexpr const char* nested_file = "processor_config.json";
constexpr const char* image_file = "preprocessor_config.json";
std::optional<JsonConfig> find_processor_settings(const fs::path& folder, const char* nested_key,
                                                  std::initializer_list<const char*> files);

// Areas, from the command line, that replace the checkpoint's.
struct PixelLimits {
    std::optional<int64_t> min_pixels;
    std::optional<int64_t> max_pixels;
};

struct ImageProcessor {
    int64_t patch = 0;   // pixels along a patch's side
    int64_t merge = 0;   // merge x merge patches make one token
    int64_t frames = 0;  // in a patch; a still image fills them all
    int64_t min_pixels = 0;
    int64_t max_pixels = 0;
    // The tower's input is byte * scale + shift, by channel. The device computes that, so only bytes are uploaded.
    std::array<float, 3> scale{};
    std::array<float, 3> shift{};

    // Reads preprocessor_config.json or processor_config.json. Where there is neither, `fallback` can give the sizes,
    // and colours are then scaled as in the published models.
    static ImageProcessor load(const fs::path& model_folder, const PixelLimits& limits,
                               const std::optional<ImageProcessor>& fallback = {});
    static ImageProcessor read(const JsonConfig& settings, const PixelLimits& limits);

    // Brings the limits in a copy of those files up to date, or writes such a file if there is none.
    void save_limits(const fs::path& model_folder) const;

    int64_t patch_bytes() const { return 3 * frames * patch * patch; }
    int64_t tokens(Grid grid) const { return grid.patches() / (merge * merge); }

    // An image that cannot be used is an InputError.
    Grid grid_for(ImageSize size) const;

    // transformers' function of that name: the grid of whole tokens that is nearest to this size, and keeps the area of
    // `count` frames within the limits. A video's count is also given rounded to whole patches.
    Grid smart_resize(double height, double width, double least, double most, double count = 1,
                      double rounded_count = 1) const;

    // Resizes to `grid` and fills `out`: (patches, patch_bytes). Patches come block by block, merge x merge at a time.
    // The image becomes each patch's frames from `first_frame` on.
    void write_patches(const Image& image, Grid grid, std::span<uint8_t> out, int64_t first_frame = 0) const;
};

}  // namespace titanite
