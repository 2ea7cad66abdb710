// Files and folders that are whole or absent, whenever the process or its host dies.
// They are written under a hidden name, forced to the disk, and then renamed.
#pragma once

#include <functional>

#include "core/files.h"

namespace titanite {

// DIR/.NAME.partial
fs::path partial_name(const fs::path& path);

// Forces a file's content, or a folder's list of names, to the disk.
void sync_path(const fs::path& path);

// Gives what was written at partial_name(path) its name, in place of anything that has it.
void publish(const fs::path& path);

// `write` makes a file or a folder at the path that it is given. If it fails, nothing is left of that.
void write_whole(const fs::path& path, const std::function<void(const fs::path&)>& write);

void remove_whole(const fs::path& path);

}  // namespace titanite
