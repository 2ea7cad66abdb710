#include "data/chat/truncation.h"

#include <algorithm>

#include "data/media/video.h"

namespace titanite {

void truncate_sample(Sample& sample, const Encoder& encoder) {
    const EncoderOptions& options = encoder.options();
    const int64_t limit = options.max_tokens;
    const int64_t length = std::ssize(sample.input_ids);
    const auto is_label = [](int32_t label) { return label != no_label; };
    const int64_t first_label =
        std::find_if(sample.labels.begin(), sample.labels.end(), is_label) - sample.labels.begin();
    const bool loses_labels = first_label >= limit && first_label < length;
    const auto lost = std::find_if(sample.images.begin(), sample.images.end(), [&](const SampleImage& image) {
        return image.first_token + options.images->tokens(image.grid) >= limit;  // its end marker must stay too
    });
    if (lost != sample.images.end() || loses_labels) {
        int64_t room = limit - length;
        for (const SampleImage& image : sample.images) room += options.images->tokens(image.grid);
        const std::string flags = flags_to_shrink(sample, room, encoder);
        throw InputError("--max-tokens {} would cut off {}; the sample fits with --max-tokens {}{}", limit,
                         lost == sample.images.end() ? "all its labels"
                         : lost->video               ? "a video"
                                                     : "an image",
                         length, flags.empty() ? "" : ", or with " + flags);
    }
    sample.input_ids.resize(limit);
    sample.labels.resize(limit);
    sample.cut = length - limit;
}

std::string flags_to_shrink(const Sample& sample, int64_t room, const Encoder& encoder) {
    const EncoderOptions& options = encoder.options();
    if (sample.images.empty()) return "";
    int64_t longest_video = 0;  // in pairs
    bool has_still = false;
    for (const SampleImage& image : sample.images) {
        has_still |= !image.video;
        if (image.video) longest_video = std::max(longest_video, image.video->pairs());
    }
    // A thin image stays over its limit, since its short side cannot shrink below one token.
    for (int64_t each = room / std::ssize(sample.images); each > 0; each /= 2) {
        ImageProcessor images = *options.images;
        images.max_pixels = each * images.patch * images.merge * images.patch * images.merge;
        images.min_pixels = std::min(images.min_pixels, images.max_pixels);
        VideoProcessor videos = *encoder.videos();
        videos.limit_pixels(images.max_pixels * images.frames * longest_video);
        int64_t tokens = 0;
        for (const SampleImage& image : sample.images) {
            tokens += images.tokens(image.video ? videos.grid_for(image.size, image.video->frames())
                                                : images.grid_for(image.size));
        }
        if (tokens > room) continue;
        std::string flags = has_still ? fmt::format(" --max-pixels {}", images.max_pixels) : "";
        if (has_still && images.min_pixels < options.images->min_pixels)
            flags += fmt::format(" --min-pixels {}", images.min_pixels);
        if (longest_video > 0) flags += fmt::format(" --video-max-pixels {}", videos.patches.max_pixels);
        return flags.substr(1);
    }
    return "";
}

}  // namespace titanite
