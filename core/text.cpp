#include "core/text.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <array>
#include <cctype>
#include <cmath>

namespace titanite {

std::string format_bytes(int64_t bytes) {
    constexpr std::array units{"KiB", "MiB", "GiB", "TiB"};
    double amount = static_cast<double>(bytes) / 1024;
    size_t unit = 0;
    for (; amount >= 1024 && unit + 1 < units.size(); unit++) amount /= 1024;
    return fmt::format("{:.1f} {}", amount, units[unit]);
}

std::string format_count(int64_t count) {
    std::string digits = std::to_string(count);
    for (int64_t place = std::ssize(digits) - 3; place > (count < 0 ? 1 : 0); place -= 3) digits.insert(place, ",");
    return digits;
}

std::string format_duration(double seconds) {
    const int64_t whole = std::llround(seconds);
    if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
    return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string count_of(int64_t count, std::string_view noun) {
    return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

std::string lower_case(std::string_view text) {
    std::string lower(text);
    for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    return lower;
}

std::string printable(std::string_view text) {
    std::string result;
    while (!text.empty()) {
        int32_t character = 0;
        const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
        const int64_t length = utf8proc_iterate(bytes, std::ssize(text), &character);
        const bool reorders =
            (character >= 0x202a && character <= 0x202e) || (character >= 0x2066 && character <= 0x2069);
        if (length < 0 || (character < 0x20 && character != '\n' && character != '\t') || character == 0x7f) {
            result += fmt::format("\\x{:02x}", bytes[0]);
        } else if ((character >= 0x80 && character < 0xa0) || reorders) {
            result += fmt::format("\\u{:04x}", character);
        } else {
            result += text.substr(0, length);
        }
        text.remove_prefix(length < 0 ? 1 : length);
    }
    return result;
}

}  // namespace titanite
