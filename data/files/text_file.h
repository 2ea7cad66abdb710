// A file of text in UTF-8 or UTF-16, read in parts. Offsets count its code units, from after any byte order mark.
#pragma once

#include <string>

#include "core/files.h"

namespace titanite {

struct Encoding {
    int64_t unit_bytes = 1;
    bool big_endian = false;
    int64_t mark_bytes = 0;

    static Encoding of(const File& file);
};

class TextFile {
public:
    TextFile(File file, Encoding encoding) : file_(std::move(file)), encoding_(encoding) {}

    const fs::path& path() const { return file_.path(); }
    int64_t size() const { return (file_.size() - encoding_.mark_bytes) / encoding_.unit_bytes; }

    // As UTF-8. Broken UTF-16 is an InputError that gives no place.
    std::string read(int64_t offset, int64_t units) const { return decode(read_bytes(offset, units)); }
    std::string read_bytes(int64_t offset, int64_t units) const;
    std::string decode(std::string bytes) const;

    // One byte for each unit, which is enough to find structure. As in UTF-8, ASCII stays as it is, another
    // character starts with a byte from 0xc0, and the rest of it is from 0x80 to 0xbf.
    std::string outline(int64_t offset, int64_t units) const;

private:
    File file_;
    Encoding encoding_;
};

// CRLF becomes LF, as when Python reads a text. A line that is not UTF-8 is an InputError with its number.
std::string plain_text(std::string_view rest, int64_t line_number = 1);

}  // namespace titanite
