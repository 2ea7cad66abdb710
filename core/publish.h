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

// Whether `path`, which another host has made, shows on this one within so many seconds. NFS remembers that a name was
// absent, and so can show a new or renamed file late.
bool appears(const fs::path& path, double seconds);
constexpr double longest_nfs_delay = 65;  // Linux trusts what it knows of a folder for up to a minute

}  // namespace titanite
