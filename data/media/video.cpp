#include "data/media/video.h"

#include <algorithm>

#include "data/setup_error.h"

namespace titanite {

Video::Video(std::shared_ptr<const VideoSource> source, const VideoProcessor& processor, int64_t& bytes_read)
    : source_(std::move(source)), pair_frames_(processor.patches.frames) {
    if (!processor.problem.empty()) throw SetupError("this model cannot take videos: {}", processor.problem);
    if (source_->frames.empty()) {
        file_ = VideoFile::open(source_->file, bytes_read);
        size_ = file_->size();
        fps_ = file_->fps();
        numbers_ = processor.choose_frames(file_->frames(), fps_, source_->fps);
    } else {
        constexpr double transformers_guess = 24;
        fps_is_guessed_ = !source_->fps && !processor.flags.fps;
        fps_ = source_->fps.value_or(processor.flags.fps.value_or(transformers_guess));
        measure_list(bytes_read);
    }
    try {
        grid_ = processor.grid_for(size_, frames());
    } catch (const InputError& error) {
        throw InputError("{}: {}", this->source(0).name(), error.what());
    }
}

// Whoever made the list has chosen the frames already.
void Video::measure_list(int64_t& bytes_read) {
    for (const Media& frame : source_->frames) {
        const ImageSize size = read_image_size(frame, bytes_read);
        if (numbers_.empty()) size_ = size;
        if (size != size_) {
            throw InputError("{}: this frame is {} x {}, but the video's first is {} x {}; give them all one size",
                             frame.name(), size.width, size.height, size_.width, size_.height);
        }
        numbers_.push_back(frames());
    }
}

Media Video::source(int64_t pair) const { return file_ ? source_->file : source_->frames[pair * pair_frames_]; }

std::string Video::timestamp(int64_t pair) const {
    const auto seconds = [&](int64_t frame) { return numbers_[std::min(frame, frames() - 1)] / fps_; };
    return fmt::format("<{:.1f} seconds>", (seconds(pair * pair_frames_) + seconds((pair + 1) * pair_frames_ - 1)) / 2);
}

// A frame fills its pair from its own place to the end, and the next one overwrites its share. So a last pair that
// lacks a frame repeats the one before.
void Video::write_pairs(std::span<const int64_t> pairs, const ImageProcessor& processor, std::span<uint8_t> out,
                        int64_t& bytes_read) const {
    struct Use {
        std::span<uint8_t> patches;
        int64_t first_frame;
    };
    std::vector<int64_t> numbers;
    std::vector<std::vector<Use>> uses;  // of each of those frames
    const int64_t pair_bytes = grid_.patches() * processor.patch_bytes();
    for (const int64_t pair : pairs) {
        const int64_t first = pair * pair_frames_;
        for (int64_t frame = first; frame < std::min(first + pair_frames_, frames()); frame++) {
            if (numbers.empty() || numbers.back() != numbers_[frame]) {
                numbers.push_back(numbers_[frame]);
                uses.emplace_back();
            }
            uses.back().push_back({out.first(pair_bytes), frame - first});
        }
        out = out.subspan(pair_bytes);
    }
    const auto take = [&](size_t place, const Image& image) {
        for (const Use& use : uses[place]) processor.write_patches(image, grid_, use.patches, use.first_frame);
    };
    if (file_) return file_->decode(numbers, take, bytes_read);
    for (size_t place = 0; place < numbers.size(); place++)
        take(place, read_image(source_->frames[numbers[place]], bytes_read));
}

}  // namespace titanite
