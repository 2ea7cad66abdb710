#include "core/checksum.h"

#include <fmt/core.h>
#include <immintrin.h>
#include <zlib.h>

#include <algorithm>
#include <cstring>

namespace titanite {

Checksum& Checksum::add(const void* data, int64_t bytes) {
    if (bytes > 0) value_ = crc32_z(value_, static_cast<const Bytef*>(data), bytes);
    return *this;
}

Checksum& Checksum::add(const File& file, int64_t offset, int64_t bytes) {
    std::string part(std::min<int64_t>(bytes, 1 << 20), '\0');
    for (int64_t done = 0; done < bytes; done += std::ssize(part)) {
        part.resize(std::min(std::ssize(part), bytes - done));
        file.read(offset + done, part.data(), std::ssize(part));
        add(part);
    }
    return *this;
}

std::string Checksum::text() const { return fmt::format("{:08x}", value_); }

uint32_t crc32c(std::string_view part, uint32_t before) {
    uint64_t crc = ~before;
    for (uint64_t word = 0; part.size() >= sizeof word; part.remove_prefix(sizeof word)) {
        std::memcpy(&word, part.data(), sizeof word);
        crc = _mm_crc32_u64(crc, word);
    }
    for (const char byte : part) crc = _mm_crc32_u8(crc, byte);
    return ~static_cast<uint32_t>(crc);
}

std::string fingerprint(const std::vector<fs::path>& files, int64_t budget) {
    constexpr int64_t block = 64 << 10;
    Checksum sum;
    for (const fs::path& path : files) {
        const File file = File::open(path);
        const int64_t size = file.size();
        const int64_t blocks = std::max<int64_t>(2, budget / block / std::ssize(files));
        sum.add(&size, sizeof size);
        if (size <= blocks * block) {
            sum.add(file, 0, size);
        } else {
            for (int64_t i = 0; i < blocks; i++) sum.add(file, (size - block) * i / (blocks - 1), block);
        }
    }
    return sum.text();
}

}  // namespace titanite
