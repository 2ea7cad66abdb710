// A video file's frames, through the programs ffprobe and ffmpeg. They open nothing but the file itself.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "core/error.h"
#include "data/media/child_process.h"
#include "data/media/image.h"

namespace titanite {

constexpr int64_t most_frames_in_file = 10'000'000;

// Threads can share one.
class VideoFile {
public:
    // Counts the frames, which reads the whole file but decodes none of it. Recent answers are remembered.
    // Adds what it reads to `bytes_read`. Errors name the file, and a missing ffprobe is a SetupError.
    static std::shared_ptr<const VideoFile> open(const Media& source, int64_t& bytes_read);

    ImageSize size() const { return size_; }  // upright
    int64_t frames() const { return std::ssize(times_); }
    double fps() const { return fps_; }

    // Calls `take` with each frame in `numbers`, which must ascend, and with its place in that list.
    using Take = std::function<void(size_t place, const Image&)>;
    void decode(std::span<const int64_t> numbers, const Take& take, int64_t& bytes_read) const;

    explicit VideoFile(Media source);

private:
    using Words = std::vector<std::string>;

    // The words that name the input go between the two lists.
    std::unique_ptr<ChildProcess> start(Words before, const Words& after) const;
    InputError unreadable(const std::vector<std::string>& complaints) const;
    void decode_some(std::span<const int64_t> numbers, size_t first_place, const Take& take) const;

    Media source_;
    int64_t bytes_ = 0;
    ImageSize size_;
    double fps_ = 0;
    std::vector<int64_t> times_;  // when each frame is shown, in ticks
    double tick_ = 0;             // in seconds
    bool seekable_ = false;       // it has an index, and every frame has a time of its own
    bool has_fps_mode_ = false;   // the option that replaces -vsync in newer versions of ffmpeg
};

}  // namespace titanite
