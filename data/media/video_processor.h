// Which frames of a video are used, and at what size: the choices of transformers' Qwen3VLVideoProcessor.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "data/media/image_processor.h"

namespace titanite {

// From the command line. They replace the checkpoint's settings.
struct VideoFlags {
    std::optional<double> fps;
    std::optional<int64_t> max_frames;
    std::optional<int64_t> max_pixels;
    bool nested_markers = true;  // one more pair of vision markers goes round the whole video
};

struct VideoProcessor {
    VideoFlags flags;
    ImageProcessor patches;     // its limits are on the area of all frames together
    std::optional<double> fps;  // frames taken from each second; without it, all
    int64_t min_frames = 0;
    int64_t max_frames = 0;
    int64_t max_frame_tokens = 0;  // 0: no limit on a single frame
    std::string problem;           // why these settings cannot be used, which matters only once a video comes

    // Reads the first that has settings of processor_config.json, video_preprocessor_config.json and
    // preprocessor_config.json.
    static VideoProcessor load(const fs::path& model_folder, const ImageProcessor& images, const VideoFlags& flags);

    // Writes these settings into a copy of the folder's files, given by name, unless those have them already.
    void save(std::map<fs::path, std::string>& files) const;

    void limit_pixels(int64_t most);

    // The numbers of the frames to take, spread evenly from the first to the last. `own_fps` replaces `fps`.
    std::vector<int64_t> choose_frames(int64_t frames, double file_fps, std::optional<double> own_fps) const;

    // A video that cannot be used is an InputError.
    Grid grid_for(ImageSize size, int64_t frames) const;
};

}  // namespace titanite
