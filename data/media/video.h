// A video in a sample. To the model it is a row of pictures, each a pair of frames with its time written before it.
// (A "pair" has temporal_patch_size frames, which is 2 in every published model.)
#pragma once

#include <span>

#include "core/extent.h"
#include "data/media/video_file.h"
#include "data/media/video_processor.h"

namespace titanite {

class Video {
public:
    // Chooses the frames and their size, and decodes nothing. Errors name the file.
    Video(std::shared_ptr<const VideoSource> source, const VideoProcessor& processor, int64_t& bytes_read);

    ImageSize size() const { return size_; }  // upright, before resizing
    Grid grid() const { return grid_; }
    int64_t frames() const { return std::ssize(numbers_); }
    int64_t pairs() const { return divide_up(frames(), pair_frames_); }
    bool is_file() const { return file_ != nullptr; }
    bool fps_is_guessed() const { return fps_is_guessed_; }

    Media source(int64_t pair) const;  // the file, or the pair's first frame
    std::string timestamp(int64_t pair) const;

    // Decodes only these pairs, which must ascend, and writes their patches one after another.
    void write_pairs(std::span<const int64_t> pairs, const ImageProcessor& processor, std::span<uint8_t> out,
                     int64_t& bytes_read) const;

private:
    void measure_list(int64_t& bytes_read);

    std::shared_ptr<const VideoSource> source_;
    std::shared_ptr<const VideoFile> file_;
    int64_t pair_frames_;
    std::vector<int64_t> numbers_;  // of the chosen frames
    double fps_ = 0;                // of all the frames
    bool fps_is_guessed_ = false;
    ImageSize size_;
    Grid grid_;
};

}  // namespace titanite
