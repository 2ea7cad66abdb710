// Tells from its first bytes what a data file is, and which files of a folder are data.
#pragma once

#include <vector>

#include "core/files.h"

namespace titanite {

enum class FileKind { json_lines, json_values, plain_text, token_shard };

// Any other kind is an InputError that says how to convert it.
FileKind kind_of_file(const fs::path& path);

// A folder stands for the data files directly in it, in order of name. Where their names tell of several splits, it
// stands for those of training, or else for one that is held out. What it passes over goes into a note.
std::vector<fs::path> list_data_files(const std::vector<fs::path>& files_and_folders, bool held_out = false);

}  // namespace titanite
