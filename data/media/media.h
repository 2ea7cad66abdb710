// Where a record's image or video is: in a file, or in the record itself.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"

namespace titanite {

struct Media {
    Media() = default;
    Media(fs::path file) : path(std::move(file)) {}

    // `address` is a path, which starts from `folder` if it is relative, or a file: or data: URI.
    // Anything else is an InputError. Nothing is ever fetched.
    static Media at(std::string_view address, const fs::path& folder);

    std::string name() const { return bytes ? "a data: URI" : path.string(); }

    fs::path path;
    std::shared_ptr<const std::string> bytes;  // instead of the path
};

struct VideoSource {
    Media file;
    std::vector<Media> frames;  // instead of the file
    std::optional<double> fps;  // the frames to take from each second of the file, or the list's own rate
};

}  // namespace titanite
