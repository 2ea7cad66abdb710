#include "commands/train/report/html.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "data/media/resize.h"

namespace titanite {
namespace {

constexpr int64_t thumbnail_side = 224;

std::string to_base64(std::string_view bytes) {
    constexpr std::string_view digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    std::string text;
    for (size_t at = 0; at < bytes.size(); at += 3) {
        const size_t count = std::min<size_t>(3, bytes.size() - at);
        uint32_t group = 0;
        for (size_t i = 0; i < count; i++) group |= uint32_t{static_cast<uint8_t>(bytes[at + i])} << (16 - 8 * i);
        for (size_t i = 0; i < 4; i++) text += i <= count ? digits[group >> (18 - 6 * i) & 63] : '=';
    }
    return text;
}

}  // namespace

std::string escape_html(std::string_view text) {
    std::string html;
    for (const char letter : printable(text)) {
        if (std::string_view("&<>\"'").find(letter) == std::string_view::npos) {
            html += letter;
        } else {
            html += fmt::format("&#{};", int{letter});
        }
    }
    return html;
}

std::string thumbnail_uri(const Image& image) {
    const int64_t longer = std::max({image.size.width, image.size.height, thumbnail_side});
    const auto shrunk = [&](int64_t side) { return std::max<int64_t>(1, side * thumbnail_side / longer); };
    return "data:image/png;base64," +
           to_base64(encode_png(resize(image, {shrunk(image.size.width), shrunk(image.size.height)})));
}

}  // namespace titanite
