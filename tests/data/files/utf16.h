// Text as Windows programs save it.
#pragma once

#include <utf8proc.h>

#include <string>

namespace titanite::test {

inline std::string utf16(const std::string& text, bool big_endian) {
    std::string bytes;
    const auto add = [&](int32_t unit) {
        for (const int shift : {big_endian ? 8 : 0, big_endian ? 0 : 8}) bytes += static_cast<char>(unit >> shift);
    };
    for (size_t at = 0; at < text.size();) {
        int32_t character = 0;
        at += utf8proc_iterate(reinterpret_cast<const uint8_t*>(&text[at]), -1, &character);
        if (character > 0xffff) add(0xd800 + ((character - 0x10000) >> 10));
        add(character > 0xffff ? 0xdc00 + (character & 0x3ff) : character);
    }
    return bytes;
}

}  // namespace titanite::test
