// Ready-made recommenders. Both take Criteo's 13 integers and 26 hashes.
#pragma once

#include <array>
#include <string_view>

#include "core/json.h"

namespace titanite {

constexpr std::array<std::string_view, 2> recommender_presets{"dlrm-mlperf", "tiny-dlrm"};

inline bool is_recommender_preset(std::string_view name) { return std::ranges::count(recommender_presets, name) > 0; }

// Its config.json.
Json recommender_preset(std::string_view name);

}  // namespace titanite
