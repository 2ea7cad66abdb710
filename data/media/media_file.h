// Opens an image or a video. One that is missing has usually been looked for from the wrong folder.
#pragma once

#include "core/error.h"
#include "core/files.h"

namespace titanite {

inline File open_media_file(const fs::path& path) {
    try {
        return File::open(path);
    } catch (const InputError& error) {
        if (std::error_code ignored; fs::exists(path, ignored)) throw;
        throw InputError("{}; a record's paths start at the data file's folder, unless --media-root names another",
                         error.what());
    }
}

}  // namespace titanite
