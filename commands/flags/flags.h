// The table of flags. The command line, config files and --help are all made from it.
#pragma once

#include "commands/flags/flag.h"

namespace titanite {

// They point into the settings.
std::vector<Flag> flags_of(Settings& s);

}  // namespace titanite
