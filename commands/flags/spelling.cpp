#include "commands/flags/spelling.h"

#include <algorithm>

namespace titanite {
namespace {

// A slip adds, drops or changes a letter, or swaps two neighbours.
size_t slips_between(const std::string& a, const std::string& b) {
    std::vector slips(a.size() + 1, std::vector<size_t>(b.size() + 1));  // between the first i of a and first j of b
    for (size_t i = 0; i <= a.size(); i++) {
        for (size_t j = 0; j <= b.size(); j++) {
            size_t& least = slips[i][j] = i + j;
            if (i == 0 || j == 0) continue;
            least = std::min(std::min(slips[i - 1][j], slips[i][j - 1]) + 1,
                             slips[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                least = std::min(least, slips[i - 2][j - 2] + 1);
        }
    }
    return slips.back().back();
}

}  // namespace

std::string did_you_mean(const std::string& typed, const std::vector<std::string>& names, const std::string& prefix) {
    const std::string* nearest = nullptr;
    size_t too_many = (typed.size() + 1) / 4 + 1;
    for (const std::string& name : names) {
        if (typed.size() > 2 * name.size()) continue;  // which also keeps an enormous word quick
        if (const size_t slips = slips_between(typed, name); slips < too_many) {
            too_many = slips;
            nearest = &name;
        }
    }
    return nearest == nullptr ? "" : " Did you mean " + prefix + *nearest + "?";
}

}  // namespace titanite
