// Numbers and text, for people to read.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace titanite {

std::string format_bytes(int64_t bytes);      // "1.5 GiB"
std::string format_count(int64_t count);      // "12,345"
std::string format_duration(double seconds);  // "2:03" or "1:02:03"

// "1 rank", "2 ranks"
std::string count_of(int64_t count, std::string_view noun);

std::string lower_case(std::string_view text);  // of ASCII letters

// Spells out what a terminal would obey: control characters other than newline and tab, those that reverse the text's
// direction, and bytes that are not UTF-8.
std::string printable(std::string_view text);

}  // namespace titanite
