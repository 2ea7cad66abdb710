#include "data/chat/jinja/strings.h"

#include <utf8proc.h>

#include <array>
#include <cstring>

#include "data/chat/jinja/limits.h"
#include "data/tokenizer/unicode.h"

namespace titanite::jinja {
namespace {

size_t bytes_of_character(char first) {
    const auto byte = static_cast<uint8_t>(first);
    return byte < 0x80 ? 1 : byte < 0xe0 ? 2 : byte < 0xf0 ? 3 : 4;
}

bool is_cased(int32_t character) {
    const utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

bool ends_line(int32_t character) {
    return (character >= '\n' && character <= '\r') || (character >= 0x1c && character <= 0x1e) || character == 0x85 ||
           character == 0x2028 || character == 0x2029;
}

bool wants_upper(Case wanted, int32_t before) {
    if (wanted == Case::lower || wanted == Case::upper) return wanted == Case::upper;
    if (wanted == Case::capitalize || before < 0) return before < 0;
    if (wanted == Case::title) return !is_cased(before);
    return is_python_space(before) || std::u32string_view(U"-({[<").find(before) != std::u32string_view::npos;
}

// Some letters have no capital, such as ß, and become those that they fold to: SS, or Ss at the start of a word.
std::string upper_of(int32_t character, bool as_title) {
    std::array<int32_t, 4> letters{character};
    int64_t count = 1;
    if (utf8proc_category(character) == UTF8PROC_CATEGORY_LL) {
        count = utf8proc_decompose_char(character, letters.data(), letters.size(), UTF8PROC_CASEFOLD, nullptr);
        if (count == 1) letters[0] = character;
    }
    std::string upper = utf8_of(as_title ? utf8proc_totitle(letters[0]) : utf8proc_toupper(letters[0]));
    for (int64_t i = 1; i < count; i++) upper += utf8_of(as_title ? letters[i] : utf8proc_toupper(letters[i]));
    return upper;
}

std::string lower_of(int32_t character, int32_t before, int32_t after) {
    if (character == U'İ') return "i\u0307";
    if (character == U'Σ' && is_cased(before) && !is_cased(after)) return "ς";
    return utf8_of(utf8proc_tolower(character));
}

}  // namespace

bool is_python_space(int32_t character) { return is_space(character) || (character >= 0x1c && character <= 0x1f); }

std::string utf8_of(int32_t character) {
    std::array<uint8_t, 4> bytes{};
    return {bytes.begin(), bytes.begin() + utf8proc_encode_char(character, bytes.data())};
}

std::vector<size_t> character_starts(std::string_view text) {
    Budget::spend(text.size() / 2);
    std::vector<size_t> starts;
    for (size_t at = 0; at < text.size(); at += bytes_of_character(text[at])) starts.push_back(at);
    starts.push_back(text.size());
    return starts;
}

size_t find_text(std::string_view text, std::string_view part, size_t from) {
    if (part.empty() || from >= text.size()) return text.find(part, from);
    const auto* found =
        static_cast<const char*>(memmem(text.data() + from, text.size() - from, part.data(), part.size()));
    Budget::spend_bytes(part.size() + (found != nullptr ? found - text.data() : text.size()) - from);
    return found != nullptr ? found - text.data() : text.npos;
}

Text strip(const Text& text, std::optional<std::string_view> characters, Sides sides) {
    const auto goes = [&](int32_t character) {
        Budget::spend(1);
        return characters ? find_text(*characters, utf8_of(character)) != std::string::npos
                          : is_python_space(character);
    };
    std::string_view rest = text.bytes();
    while (sides != Sides::back && !rest.empty() && goes(first_character(rest)))
        rest.remove_prefix(bytes_of_character(rest[0]));
    const size_t first = text.size() - rest.size();
    while (sides != Sides::front && !rest.empty() && goes(last_character(rest)))
        rest.remove_suffix(utf8_of(last_character(rest)).size());
    return text.slice(first, first + rest.size());
}

std::vector<Text> split(const Text& text, std::optional<std::string_view> separator, int64_t most) {
    const std::string_view bytes = text.bytes();
    std::vector<Text> parts;
    size_t start = 0;
    if (separator) {
        if (separator->empty()) throw InputError("the separator is empty");
        for (size_t at = 0; std::ssize(parts) != most && (at = find_text(bytes, *separator, start)) != bytes.npos;) {
            parts.push_back(text.slice(start, at));
            start = at + separator->size();
        }
        parts.push_back(text.slice(start, bytes.size()));
        return parts;
    }
    Budget::spend(bytes.size());
    const auto rest_after = [&](size_t at, CharacterTest test) {
        return bytes.size() - strip_front(bytes.substr(at), test).size();
    };
    const auto in_word = [](int32_t character) { return character >= 0 && !is_python_space(character); };
    while ((start = rest_after(start, is_python_space)) < bytes.size()) {
        const size_t end = std::ssize(parts) == most ? bytes.size() : rest_after(start, in_word);
        parts.push_back(text.slice(std::exchange(start, end), end));
    }
    return parts;
}

std::vector<Text> split_lines(const Text& text) {
    const std::string_view bytes = text.bytes();
    std::vector<Text> lines;
    size_t start = 0;
    for (size_t at = 0; at < bytes.size();) {
        const size_t next = at + (bytes.substr(at).starts_with("\r\n") ? 2 : bytes_of_character(bytes[at]));
        if (ends_line(first_character(bytes.substr(at)))) lines.push_back(text.slice(std::exchange(start, next), at));
        at = next;
    }
    if (start < bytes.size()) lines.push_back(text.slice(start, bytes.size()));
    return lines;
}

Text replace(const Text& text, std::string_view old, const Text& replacement, int64_t most) {
    if (old.empty()) unsupported("replacing an empty string");
    Text result;
    size_t start = 0;
    int64_t count = 0;
    for (size_t at = 0; count++ != most && (at = find_text(text.bytes(), old, start)) != old.npos;) {
        result.append(text, start, at);
        const size_t first = result.size();
        result.append(replacement);
        result.claim(first, text.origin(at));  // it stands for the data that it replaces
        start = at + old.size();
    }
    result.append(text, start, text.size());
    return result;
}

Text recase(const Text& text, Case wanted) {
    Text result;
    int32_t before = -1;
    for (size_t at = 0; at < text.size();) {
        const int32_t character = first_character(text.bytes().substr(at));
        const size_t next = at + bytes_of_character(text.bytes()[at]);
        result.append(wants_upper(wanted, before)
                          ? upper_of(character, wanted == Case::capitalize || wanted == Case::title)
                          : lower_of(character, before, first_character(text.bytes().substr(next))),
                      text.origin(at));
        before = character;
        at = next;
    }
    result.is_markup = text.is_markup;
    return result;
}

Text escape_html(const Text& text) {
    if (text.is_markup) return text.slice(0, text.size());
    constexpr std::array entities{"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    Text result;
    for (size_t at = 0; at < text.size(); at++) {
        const size_t entity = std::string_view("&<>'\"").find(text.bytes()[at]);
        result.append(entity < entities.size() ? entities[entity] : text.bytes().substr(at, 1), text.origin(at));
    }
    result.is_markup = true;
    return result;
}

}  // namespace titanite::jinja
