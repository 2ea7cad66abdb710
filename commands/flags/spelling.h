// Suggests what a mistyped command, flag or key was meant to be.
#pragma once

#include <string>
#include <vector>

namespace titanite {

// A sentence such as " Did you mean --model?", with its space. Empty if no name is within a few slips of `typed`.
std::string did_you_mean(const std::string& typed, const std::vector<std::string>& names, const std::string& prefix);

}  // namespace titanite
