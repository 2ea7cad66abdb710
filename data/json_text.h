// JSON that users bring in bulk: parsing it within limits, writing it as Python does, and quoting it in messages.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace titanite {

// Both throw an InputError without a place. The ordered kind of object is searched linearly, so its keys are limited.
nlohmann::ordered_json parse_ordered_json(std::string_view text);
nlohmann::json parse_large_json(std::string_view text);

// What a chat template's `tojson` gives.
std::string python_json(const nlohmann::ordered_json& value);

// The start of some text, in quotes, with everything but printable ASCII escaped.
std::string excerpt(std::string_view text);

}  // namespace titanite
