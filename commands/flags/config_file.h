// Flags in a TOML file: `batch-size = 8` stands for `--batch-size 8`.
#pragma once

#include "commands/flags/flags.h"
#include "core/files.h"

namespace titanite {

struct ConfigEntry {
    std::string name;  // the flag's
    std::vector<std::string> words;
    std::string place;  // "FILE:LINE: key"
};

std::vector<ConfigEntry> read_config_file(const fs::path& path);

// "~/data" and "~ada/data", as a shell would on the command line.
std::string expand_home(const std::string& path);

bool is_written_by_a_run(const fs::path& path);  // though it may have been edited since
bool is_as_a_run_wrote_it(const fs::path& path);

// All the command's flags that have a value, as a file that repeats the run from any folder.
std::string config_file_text(Settings settings);

}  // namespace titanite
