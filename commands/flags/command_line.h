// From argv, and any --config file, to Settings.
#pragma once

#include "commands/flags/settings.h"

namespace titanite {

struct CommandLine {
    Settings settings;
    std::string answer;  // for --help and --version: print this, and do nothing else
};

CommandLine parse_command_line(int argc, const char* const* argv);

}  // namespace titanite
