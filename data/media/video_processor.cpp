#include "data/media/video_processor.h"

#include <algorithm>
#include <cmath>

#include "core/json.h"

namespace titanite {
namespace {

constexpr const char* video_key = "video_processor";
constexpr const char* video_file = "video_preprocessor_config.json";

constexpr int64_t most_frames = 100'000;

// Videos have defaults of their own, and their limits have only one spelling.
ImageProcessor read_patches(const JsonConfig& settings) {
    Json merged{{"size", {{"shortest_edge", 128 * 32 * 32}, {"longest_edge", 768 * 32 * 32}}},
                {"patch_size", 16},
                {"image_mean", 0.5},
                {"image_std", 0.5}};
    for (const auto& item : settings.json().items()) {
        if (settings.has(item.key()) && !item.key().ends_with("_pixels")) merged[item.key()] = item.value();
    }
    return ImageProcessor::read(JsonConfig(merged, settings.place("")), {});
}

void read_sampling(const JsonConfig& settings, VideoProcessor& processor) {
    processor.fps = settings.positive("fps", 2);
    if (settings.json().contains("fps") && !settings.has("fps")) processor.fps.reset();
    processor.min_frames = settings.count("min_frames", most_frames, 4);
    processor.max_frames = settings.count("max_frames", most_frames, 768);
    if (!settings.get("do_sample_frames", true)) {
        processor.fps.reset();
        processor.min_frames = 1;
        processor.max_frames = most_frames;
    } else if (settings.has("num_frames")) {
        processor.fps.reset();
        processor.min_frames = processor.max_frames = settings.count("num_frames", most_frames);
    }
    if (settings.get("cap_pixels_per_frame", false))
        processor.max_frame_tokens = settings.count("max_video_tokens", most_frames, 768);
}

// The tower has one way to cut patches and to scale colours.
void check_like_images(const ImageProcessor& videos, const ImageProcessor& images, const JsonConfig& settings) {
    const auto traits = [](const ImageProcessor& p) { return std::tie(p.patch, p.merge, p.frames, p.scale, p.shift); };
    if (traits(videos) == traits(images)) return;
    throw InputError(
        "{}, image_std, patch_size, merge_size and temporal_patch_size must be the same for videos as for images; "
        "make them agree",
        settings.place("image_mean"));
}

}  // namespace

VideoProcessor VideoProcessor::load(const fs::path& model_folder, const ImageProcessor& images,
                                    const VideoFlags& flags) {
    VideoProcessor processor{flags, images};
    try {
        const std::optional<JsonConfig> settings =
            find_processor_settings(model_folder, video_key, {video_file, image_file});
        read_sampling(settings.value_or(JsonConfig(Json::object(), "")), processor);
        if (settings) {
            processor.patches = read_patches(*settings);
            check_like_images(processor.patches, images, *settings);
        }
    } catch (const InputError& error) {
        processor.problem = error.what();
    }
    if (flags.fps) processor.fps = flags.fps;
    if (flags.max_frames) processor.max_frames = *flags.max_frames;
    if (flags.max_pixels) processor.limit_pixels(*flags.max_pixels);
    return processor;
}

// Enlarging rounds up, so a minimum that is in the way goes well below.
void VideoProcessor::limit_pixels(int64_t most) {
    patches.max_pixels = most;
    if (patches.min_pixels > most) patches.min_pixels = (most + 3) / 4;
}

void VideoProcessor::save(std::map<fs::path, std::string>& files) const {
    const auto parse = [&](const char* name) {
        const Json document = files.contains(name) ? Json::parse(files[name], nullptr, false) : Json();
        return document.is_object() ? document : Json::object();
    };
    Json nested = parse(nested_file);
    const bool is_nested = nested[video_key].is_object();
    const bool has_own = is_nested || files.contains(video_file);
    if (!problem.empty() || (has_own && !flags.fps && !flags.max_frames && !flags.max_pixels)) return;
    Json changes{{"size", {{"shortest_edge", patches.min_pixels}, {"longest_edge", patches.max_pixels}}}};
    if (flags.fps || flags.max_frames) {
        changes.update({{"do_sample_frames", true},
                        {"fps", fps ? Json(*fps) : Json()},
                        {"num_frames", nullptr},
                        {"min_frames", std::min(min_frames, max_frames)},
                        {"max_frames", max_frames}});
    }
    if (is_nested) {
        nested[video_key].update(changes);
        files[nested_file] = nested.dump(2) + "\n";
    }
    if (is_nested && !files.contains(video_file)) return;
    Json own = parse(files.contains(video_file) ? video_file : image_file);
    if (own.empty()) {
        own = {{"patch_size", patches.patch}, {"merge_size", patches.merge}, {"temporal_patch_size", patches.frames}};
    }
    for (const char* key : {"image_processor_type", "min_pixels", "max_pixels"}) own.erase(key);
    own["video_processor_type"] = "Qwen3VLVideoProcessor";
    own.update(changes);
    files[video_file] = own.dump(2) + "\n";
}

std::vector<int64_t> VideoProcessor::choose_frames(int64_t frames, double file_fps,
                                                   std::optional<double> own_fps) const {
    const std::optional<double> rate = own_fps ? own_fps : fps;
    const double all = frames;
    int64_t count = std::min<double>(std::max<double>(rate ? all / file_fps * *rate : all, min_frames), max_frames);
    if (rate) count = std::min(count, frames);
    const double step = count > 1 ? (all - 1) / static_cast<double>(count - 1) : 0;
    std::vector<int64_t> numbers(count);
    for (int64_t i = 0; i < count; i++) numbers[i] = std::llrint(static_cast<double>(i) * step);  // ties go to even
    return numbers;
}

// The arithmetic is in transformers' order.
Grid VideoProcessor::grid_for(ImageSize size, int64_t frames) const {
    const double side = patches.patch * patches.merge;
    const double count = std::max(frames, patches.frames);
    double height = size.height, width = size.width;
    if (height < side || width < side) {
        const double grow = std::max(side / height, side / width);
        height = std::floor(height * grow);
        width = std::floor(width * grow);
    }
    if (std::max(height, width) > most_elongated * std::min(height, width)) {
        throw InputError("the frames are {} x {}, and one side may be at most {} times the other; crop or pad them",
                         size.width, size.height, most_elongated);
    }
    const double least = patches.min_pixels;
    double most = patches.max_pixels;
    if (max_frame_tokens > 0) {
        const double share = std::min(max_frame_tokens * side * side, std::floor(most / count));
        most = count * std::max(share, std::floor(least * 1.05));
    }
    return patches.smart_resize(height, width, least, most, count,
                                std::nearbyint(count / patches.frames) * patches.frames);
}

}  // namespace titanite
