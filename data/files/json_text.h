// JSON that users bring in bulk: parsing it within limits, writing it as Python does, and quoting it in messages.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "core/error.h"

namespace titanite {

// The errors of these three name no file. In a text of many lines, they count those from `first_line`.
nlohmann::ordered_json parse_json(std::string_view text, int64_t first_line = 1);
void check_json_limits(size_t depth, size_t keys_in_object);
InputError json_error(size_t byte, std::string_view parser_message, std::string_view of_line = "");

// What a chat template's `tojson` gives.
std::string python_json(const nlohmann::ordered_json& value);

// The start of some text, in quotes, with what cannot be seen escaped.
std::string excerpt(std::string_view text);

}  // namespace titanite
