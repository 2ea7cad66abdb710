// Tells from its first bytes and its name what a data file is.
#pragma once

#include <optional>

#include "core/files.h"

namespace titanite {

// A table is Parquet or Arrow. `compressed` is zstd, xz or bzip2. The last three are read from an unpacked copy.
enum class FileKind { json_lines, json_values, csv, plain_text, token_shard, tar, table, gzip, compressed };

// A file that is not recognised has a `problem`, which says how to convert it.
struct Finding {
    std::optional<FileKind> kind;
    std::string problem;
    bool is_data = true;  // even if it cannot be read
};

// The file may be the unpacked copy of the one that its path names.
Finding examine(File file);

// Whatever its case, and before any .gz or the like.
bool has_extension(const fs::path& path, std::initializer_list<std::string_view> extensions);
bool is_named_as_text(const fs::path& path);
bool is_named_as_video(const fs::path& path);
bool is_named_as_media(const fs::path& path);  // an image or a video

}  // namespace titanite
