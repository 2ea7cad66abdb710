// What a data file is, by the ending of its name. To add a format, give it a kind and a row of `endings`, and have
// data_files.cpp index and read it.
#pragma once

#include <optional>

#include "core/files.h"

namespace titanite {

// Criteo's files have no ending of their own: for a recommender, any text that is not JSON is taken for one.
// A table is Parquet or Arrow. `compressed` is zstd, xz or bzip2. The last three are read from an unpacked copy.
// The order matters: text comes before token_shard, and a binary kind that is read in place between it and table.
enum class FileKind { json_lines, json_values, csv, plain_text, criteo, token_shard, tar, table, gzip, compressed };

// `file` is the one at its path or, if `unpacked`, the copy of it. Token shards go by their magic number, and a file
// with any other ending is JSON if it starts like that.
std::optional<FileKind> kind_of(File file, bool unpacked = false);

// For a file that has no kind, or cannot be of the one that its name gives: an InputError that says what it starts
// with.
void check_readable(File file, std::optional<FileKind> kind);

bool is_blank(const fs::path& path);

// Whatever its case, and before any .gz or the like.
bool has_extension(const fs::path& path, std::initializer_list<std::string_view> extensions);
bool is_named_as_text(const fs::path& path);
bool is_named_as_video(const fs::path& path);
bool is_named_as_media(const fs::path& path);  // an image or a video

}  // namespace titanite
