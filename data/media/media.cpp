#include "data/media/media.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/text.h"
#include "data/files/json_text.h"

namespace titanite {
namespace {

constexpr size_t longest_path = 4096;

// What stands before the colon, in lower case. Empty if that cannot be a URI's scheme.
std::string scheme_of(std::string_view address) {
    const auto end = std::find_if_not(address.begin(), address.end(), [](uint8_t byte) { return std::isalnum(byte); });
    if (end == address.end() || *end != ':') return "";
    return lower_case({address.begin(), end});
}

// A % that starts no escape stays, since many programs write file: URIs without escaping them.
std::string decode_percents(std::string_view text) {
    std::string plain;
    for (size_t at = 0; at < text.size(); ++at) {
        const char* digits = text.data() + at + 1;
        uint8_t byte = 0;
        const bool escape =
            text[at] == '%' && at + 2 < text.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
        plain += escape ? static_cast<char>(byte) : text[at];
        at += escape ? 2 : 0;
    }
    return plain;
}

// Takes both the usual alphabet and the one for URLs, with or without padding and line breaks.
std::string decode_base64(std::string_view text) {
    static constexpr auto values = [] {
        std::array<int, 256> table{};
        table.fill(-1);
        constexpr std::string_view base64_digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
        for (int value = 0; value < 64; ++value) table[base64_digits[value]] = value;
        table['-'] = 62;
        table['_'] = 63;
        return table;
    }();
    std::string bytes;
    bytes.reserve(text.size() / 4 * 3 + 2);
    uint32_t bits = 0;
    int count = 0;
    for (const uint8_t letter : text.substr(0, text.find_last_not_of("= \r\n") + 1)) {
        if (values[letter] < 0) {
            if (letter == '\r' || letter == '\n') continue;
            throw InputError("a file inside the record holds {}, which is not base64; encode the file again",
                             excerpt(std::string(1, static_cast<char>(letter))));
        }
        bits = bits << 6 | values[letter];
        count += 6;
        if (count < 8) continue;
        count -= 8;
        bytes += static_cast<char>(bits >> count);
    }
    return bytes;
}

Media from_data_uri(std::string_view uri) {
    const size_t comma = uri.find(',');
    if (comma == uri.npos || !uri.substr(0, comma).ends_with(";base64"))
        throw InputError("{} is not base64; write it as data:image/png;base64,...", excerpt(uri));
    return Media::holding(decode_base64(uri.substr(comma + 1)), "a data: URI");
}

// By how a PNG, JPEG, GIF, WebP, BMP or TIFF file starts in base64, which has no dot.
bool could_be_base64_image(std::string_view text) {
    constexpr std::array starts{"iVBORw0KGg", "/9j/", "R0lGOD", "UklGR", "Qk", "SUkqA", "TU0AK"};
    return text.size() > 32 && text.find('.') == text.npos &&
           std::ranges::any_of(starts, [&](const char* start) { return text.starts_with(start); });
}

// qwen-vl-utils reads file://images/a.png as a relative path, so what would be a host's name is part of the path.
std::string path_in_file_uri(std::string_view uri) {
    uri.remove_prefix(std::string_view("file:").size());
    if (uri.starts_with("//localhost/")) uri.remove_prefix(std::string_view("//localhost").size());
    if (uri.starts_with("//")) uri.remove_prefix(2);
    return decode_percents(uri);
}

}  // namespace

fs::path find_under(std::span<const fs::path> roots, const fs::path& path) {
    for (size_t i = 0; roots.size() > 1 && i < roots.size(); i++) {
        if (std::error_code absent; fs::exists(roots[i] / path, absent)) return roots[i] / path;
    }
    return roots.empty() ? path : roots[0] / path;
}

Media Media::holding(std::string bytes, const char* name) {
    Media media;
    media.bytes_name = name;
    media.bytes = std::make_shared<const std::string>(std::move(bytes));
    return media;
}

Media Media::at(std::string_view address, std::span<const fs::path> roots) {
    if (std::error_code absent; could_be_base64_image(address) &&
                                (address.size() > longest_path || !fs::exists(find_under(roots, address), absent)))
        return holding(decode_base64(address));
    const std::string scheme = scheme_of(address);
    if (scheme == "data") return from_data_uri(address);
    if (!scheme.empty() && scheme != "file" && address.substr(scheme.size()).starts_with("://")) {
        throw InputError(
            "{} is a web address (URL), and titanite fetches nothing; download it, and give the file's path",
            excerpt(address));
    }
    const std::string path = scheme == "file" ? path_in_file_uri(address) : std::string(address);
    if (path.size() > longest_path)
        throw InputError("{} is too long for a path; if it is base64, put data:;base64, before it", excerpt(address));
    const auto is_control = [](uint8_t byte) { return byte < ' ' || byte == 0x7f; };
    if (path.empty() || std::any_of(path.begin(), path.end(), is_control))
        throw InputError("{} is not a file's path; correct it", excerpt(address));
    return find_under(roots, path);
}

}  // namespace titanite
