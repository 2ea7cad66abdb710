// From argv, and any --config file, to Options.
#pragma once

#include "commands/flags/options.h"

namespace titanite {

struct CommandLine {
    Options options;
    std::string answer;  // for --help and --version: print this, and do nothing else
};

CommandLine parse_command_line(int argc, const char* const* argv);

}  // namespace titanite
