#include "data/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/error.h"

namespace titanite {
namespace {

// Returns the character's length in bytes, which is negative if it is broken.
int64_t read_character(std::string_view text, int32_t& character) {
    character = -1;
    return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &character);
}

size_t start_of_last_character(std::string_view text) {
    size_t start = text.empty() ? 0 : text.size() - 1;
    while (start > 0 && (text[start] & 0xc0) == 0x80) --start;
    return start;
}

int combining_class(int32_t character) {
    return character < 0x300 ? 0 : utf8proc_get_property(character)->combining_class;
}

std::vector<int32_t> decompose(std::string_view text) {
    std::vector<int32_t> characters;
    characters.reserve(text.size());
    while (!text.empty()) {
        int32_t character = 0;
        text.remove_prefix(read_character(text, character));
        std::array<int32_t, 8> parts{};  // Unicode's longest has four
        const auto count = utf8proc_decompose_char(character, parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr);
        characters.insert(characters.end(), parts.begin(), parts.begin() + count);
    }
    return characters;
}

// utf8proc would sort a run of accents in quadratic time.
void sort_accents(std::vector<int32_t>& characters) {
    for (auto run = characters.begin(); run != characters.end();) {
        run = std::find_if(run, characters.end(), combining_class);
        const auto end = std::find_if_not(run, characters.end(), combining_class);
        if (end - run > 1) {
            std::stable_sort(run, end, [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
        }
        run = end;
    }
}

std::string compose(std::vector<int32_t> characters) {
    const int64_t count = std::ssize(characters);
    characters.push_back(0);  // the UTF-8 is written in place, with a zero after it
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    const int64_t bytes = utf8proc_reencode(characters.data(), count, options);
    EXPECT(bytes >= 0);
    return {reinterpret_cast<const char*>(characters.data()), static_cast<size_t>(bytes)};
}

}  // namespace

void check_utf8(std::string_view text) {
    for (size_t at = 0; at < text.size();) {
        int32_t character = 0;
        const int64_t bytes = (text[at] & 0x80) == 0 ? 1 : read_character(text.substr(at), character);
        if (bytes < 0) throw InputError("byte {} of the text is not UTF-8; convert the text to UTF-8", at + 1);
        at += bytes;
    }
}

std::string to_nfc(std::string_view text) {
    // Nothing changes below U+0300, the first accent, whose first byte is 0xcc.
    if (std::all_of(text.begin(), text.end(), [](uint8_t byte) { return byte < 0xcc; })) return std::string(text);
    std::vector<int32_t> characters = decompose(text);
    sort_accents(characters);
    // utf8proc 2.8 loses the Hangul vowel U+11A7 after a syllable. It joins with nothing, so start afresh there.
    std::string normal;
    for (auto start = characters.begin(); start != characters.end();) {
        const auto end = std::find(start + 1, characters.end(), 0x11a7);
        normal += compose({start, end});
        start = end;
    }
    return normal;
}

int32_t first_character(std::string_view text) {
    int32_t character = 0;
    read_character(text, character);
    return character;
}

int32_t last_character(std::string_view text) { return first_character(text.substr(start_of_last_character(text))); }

bool is_space(int32_t character) {
    if ((character >= '\t' && character <= '\r') || character == 0x85) return true;
    const utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool is_word_character(int32_t character) {
    const utf8proc_category_t category = utf8proc_category(character);
    const bool letter_mark_or_digit = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL;
    const bool joiner = category == UTF8PROC_CATEGORY_PC || character == 0x200c || character == 0x200d;
    return letter_mark_or_digit || joiner;
}

std::string_view strip_front(std::string_view text, CharacterTest strip) {
    int32_t character = 0;
    while (strip(first_character(text))) text.remove_prefix(read_character(text, character));
    return text;
}

std::string_view strip_back(std::string_view text, CharacterTest strip) {
    while (strip(last_character(text))) text = text.substr(0, start_of_last_character(text));
    return text;
}

}  // namespace titanite
