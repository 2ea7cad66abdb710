// JSON that users bring in bulk: parsing it within limits, and quoting it in messages.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "core/error.h"

namespace titanite {

// The errors of these three name no file. In a text of many lines, they count those from `first_line`.
nlohmann::ordered_json parse_json(std::string_view text, int64_t first_line = 1);
void check_json_limits(size_t depth, size_t keys_in_object);
InputError json_error(size_t byte, std::string_view parser_message, std::string_view of_line = "");

// Python keeps every digit of an integer, so one beyond 64 bits is parsed as a binary value that holds its digits.
std::optional<std::string> big_integer_in(const nlohmann::ordered_json& value);
bool is_bytes(const nlohmann::ordered_json& value);  // any other binary value, which only a table or a tar can hold

// The start of some text, in quotes, with what cannot be seen escaped.
std::string excerpt(std::string_view text);

}  // namespace titanite
