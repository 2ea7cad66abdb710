#include "core/hub.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

#include "core/error.h"

namespace titanite {
namespace {

// Where the huggingface_hub library keeps its downloads.
fs::path hub_cache() {
    constexpr std::array<std::pair<const char*, const char*>, 5> places{{{"HF_HUB_CACHE", ""},
                                                                         {"HUGGINGFACE_HUB_CACHE", ""},
                                                                         {"HF_HOME", "hub"},
                                                                         {"XDG_CACHE_HOME", "huggingface/hub"},
                                                                         {"HOME", ".cache/huggingface/hub"}}};
    for (const auto& [variable, below] : places) {
        const char* value = std::getenv(variable);
        if (value != nullptr && *value != '\0') return fs::path(value) / below;
    }
    return {};
}

}  // namespace

bool looks_like_hub_name(const std::string& name) {
    const auto allowed = [](unsigned char letter) {
        return std::isalnum(letter) != 0 || std::string_view("-_./").find(letter) != std::string::npos;
    };
    return std::count(name.begin(), name.end(), '/') == 1 && std::all_of(name.begin(), name.end(), allowed) &&
           name.front() != '.' && name.front() != '/' && name.back() != '/';
}

fs::path find_in_hub_cache(HubKind kind, const std::string& name) {
    const char* noun = kind == HubKind::model ? "model" : "dataset";
    const size_t slash = name.find('/');
    const fs::path repository =
        hub_cache() / fmt::format("{}s--{}--{}", noun, name.substr(0, slash), name.substr(slash + 1));
    std::string commit;
    std::ifstream(repository / "refs/main") >> commit;
    if (commit.empty() || !fs::is_directory(repository / "snapshots" / commit)) {
        throw InputError(
            "{0}: there is no such folder, nor such a {1} in the hub cache at {2}. To download it, run `hf download "
            "{0}{3}`",
            name, noun, hub_cache().string(), kind == HubKind::model ? "" : " --repo-type dataset");
    }
    return repository / "snapshots" / commit;
}

}  // namespace titanite
