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

// CRC-32C, which the processor computes several times as fast. Each part goes on from the result for those before it.
uint32_t crc32c(std::string_view part, uint32_t before = 0);

// Of the files' sizes and content, in this order, but not of their names. The files share `budget` bytes, with at least
// 128 KiB for each, and one that exceeds its share is sampled at even steps. Checkpoints hold the result, so it must
// never change.
std::string fingerprint(const std::vector<fs::path>& files, int64_t budget = 64 << 20);

}  // namespace titanite
