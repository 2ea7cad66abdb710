// Writing Protocol Buffers. The few flat messages that we need do not call for the library and its compiler.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

namespace titanite {

// A number's bytes, the lowest first.
template <class T>
std::string bytes_of(T value) {
    const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
    return {bytes.begin(), bytes.end()};
}

// Each field is its number and wire type, and then its value.
class Protobuf {
public:
    // Seven bits a byte, the lowest first. The top bit says that more follow.
    static std::string varint(uint64_t value) {
        std::string bytes;
        for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
        return bytes + static_cast<char>(value);
    }

    Protobuf& integer(int field, int64_t value) { return add(field, 0, varint(value)); }
    Protobuf& real(int field, double value) { return add(field, 1, bytes_of(value)); }
    Protobuf& real(int field, float value) { return add(field, 5, bytes_of(value)); }
    Protobuf& text(int field, std::string_view value) { return add(field, 2, varint(value.size()).append(value)); }
    Protobuf& message(int field, const Protobuf& value) { return text(field, value.bytes_); }

    const std::string& bytes() const { return bytes_; }

private:
    Protobuf& add(int field, int wire_type, const std::string& value) {
        bytes_ += varint(field << 3 | wire_type) + value;
        return *this;
    }

    std::string bytes_;
};

}  // namespace titanite
