// Parquet and Arrow files. Apache Arrow's libraries are large, so only a second program links them: arrow/main.cpp.
// It prints each row as 8 bytes of length and then a MessagePack map, which is JSON that can also hold an image's
// bytes.
#pragma once

#include <functional>

#include "core/json.h"
#include "data/files/record_index.h"

namespace titanite {

extern const char* const built_arrow_folder;

// Passes on what that program prints.
void unpack_table(const fs::path& path, const std::function<void(std::string_view)>& write);

// Of those rows. A row's line is its number.
RecordIndex index_rows(const File& rows);
Json parse_row(std::string_view row);

}  // namespace titanite
