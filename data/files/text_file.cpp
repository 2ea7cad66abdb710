#include "data/files/text_file.h"

#include <iconv.h>

#include <algorithm>

#include "core/error.h"
#include "data/tokenizer/unicode.h"

namespace titanite {

Encoding Encoding::of(const File& file) {
    std::string start(std::min<int64_t>(file.size(), 3), '\0');
    file.read(0, start.data(), std::ssize(start));
    if (start == "\xef\xbb\xbf") return {1, false, 3};
    if (start.starts_with("\xff\xfe")) return {2, false, 2};
    if (start.starts_with("\xfe\xff")) return {2, true, 2};
    return {};
}

std::string TextFile::read_bytes(int64_t offset, int64_t units) const {
    std::string bytes(units * encoding_.unit_bytes, '\0');
    file_.read(encoding_.mark_bytes + offset * encoding_.unit_bytes, bytes.data(), std::ssize(bytes));
    return bytes;
}

std::string TextFile::decode(std::string bytes) const {
    if (encoding_.unit_bytes == 1) return bytes;
    std::string text(3 * (bytes.size() / 2), '\0');
    char* from = bytes.data();
    char* to = text.data();
    size_t unread = bytes.size();
    size_t room = text.size();
    iconv_t converter = iconv_open("UTF-8", encoding_.big_endian ? "UTF-16BE" : "UTF-16LE");
    if (reinterpret_cast<intptr_t>(converter) == -1)
        throw RunError("{}: this system cannot convert UTF-16; save the file as UTF-8", path().string());
    iconv(converter, &from, &unread, &to, &room);
    iconv_close(converter);
    if (unread > 0) throw InputError("the UTF-16 text has half of a surrogate pair; remove it");
    text.resize(text.size() - room);
    return text;
}

std::string TextFile::outline(int64_t offset, int64_t units) const {
    std::string bytes = read_bytes(offset, units);
    if (encoding_.unit_bytes == 1) return bytes;
    const int high_byte = encoding_.big_endian ? 0 : 1;
    for (int64_t i = 0; i < units; i++) {
        const uint8_t high = bytes[2 * i + high_byte];
        const uint8_t low = bytes[2 * i + 1 - high_byte];
        const bool second_surrogate = (high & 0xfc) == 0xdc;
        bytes[i] = static_cast<char>(high == 0 && low < 0x80 ? low : second_surrogate ? 0x80 : 0xc0);
    }
    bytes.resize(units);
    return bytes;
}

std::string plain_text(std::string_view rest, int64_t line_number) {
    std::string text;
    for (; !rest.empty(); line_number++) {
        const std::string_view line = rest.substr(0, std::min(rest.find('\n'), rest.size() - 1) + 1);
        rest.remove_prefix(line.size());
        try {
            check_utf8(line);
        } catch (const InputError& error) {
            throw InputError("line {}: {}", line_number, error.what());
        }
        text += line;
        if (line.ends_with("\r\n")) text.erase(text.size() - 2, 1);
    }
    return text;
}

}  // namespace titanite
