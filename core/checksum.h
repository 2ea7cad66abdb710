// Telling whether a file is still what it was.
#pragma once

#include <string>
#include <vector>

#include "core/files.h"

namespace titanite {

// CRC-32, as in zlib and gzip.
class Checksum {
public:
    Checksum& add(const void* data, int64_t bytes);
    Checksum& add(std::string_view text) { return add(text.data(), std::ssize(text)); }
    Checksum& add(const File& file, int64_t offset, int64_t bytes);

    std::string text() const;  // eight hexadecimal digits

private:
    uint32_t value_ = 0;
};

// Of the files' sizes and content, in this order, but not of their names. The files share 64 MiB, with at least 128 KiB
// for each, and one that exceeds its share is sampled at even steps. Checkpoints hold the result, so it must never
// change.
std::string fingerprint(const std::vector<fs::path>& files);

}  // namespace titanite
