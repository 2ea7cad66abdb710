// What --version prints: the release, the commit, the back ends and the libraries.
#pragma once

#include <string>

namespace titanite {

std::string describe_version();

}  // namespace titanite
