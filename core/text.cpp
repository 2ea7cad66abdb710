#include "core/text.h"

#include <fmt/core.h>

#include <array>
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

std::string printable(std::string_view text) {
    const auto byte = [&](size_t index) { return index < text.size() ? static_cast<unsigned char>(text[index]) : 0; };
    std::string result;
    for (size_t index = 0; index < text.size(); index++) {
        if ((byte(index) < 0x20 && byte(index) != '\n' && byte(index) != '\t') || byte(index) == 0x7f) {
            result += fmt::format("\\x{:02x}", byte(index));
        } else if (byte(index) == 0xc2 && byte(index + 1) >= 0x80 && byte(index + 1) < 0xa0) {  // the C1 controls
            result += fmt::format("\\u{:04x}", byte(++index));
        } else {
            result += text[index];
        }
    }
    return result;
}

}  // namespace titanite
