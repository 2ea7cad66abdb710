// Where a record's image or video is: in a file, or in the record itself.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"

namespace titanite {

struct Media {
    Media() = default;
    Media(fs::path file) : path(std::move(file)) {}

    // `address` is a path, a file: or data: URI, or an image in base64. A relative path is looked for under each of the
    // `roots` in turn. Anything else is an InputError. Nothing is ever fetched.
    static Media at(std::string_view address, std::span<const fs::path> roots);
    static Media holding(std::string bytes, const char* name = "a file inside the record");

    std::string name() const { return bytes ? bytes_name : path.string(); }

    fs::path path;
    std::shared_ptr<const std::string> bytes;  // instead of the path
    const char* bytes_name = "";
};

// The first of the roots that has it, or else the first.
fs::path find_under(std::span<const fs::path> roots, const fs::path& path);

struct VideoSource {
    Media file;
    std::vector<Media> frames;  // instead of the file
    std::optional<double> fps;  // the frames to take from each second of the file, or the list's own rate
};

}  // namespace titanite
