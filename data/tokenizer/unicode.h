// What the tokenizer and the chat formats need to know about characters. All text is UTF-8.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace titanite {

// Throws an InputError. The other functions take text that has passed.
void check_utf8(std::string_view text);

// Normal form C: a letter and its accents become one character, where there is one.
std::string to_nfc(std::string_view text);

// -1 for empty text.
int32_t first_character(std::string_view text);
int32_t last_character(std::string_view text);

bool is_space(int32_t character);
bool is_word_character(int32_t character);

using CharacterTest = bool (*)(int32_t);
std::string_view strip_front(std::string_view text, CharacterTest strip);
std::string_view strip_back(std::string_view text, CharacterTest strip);

}  // namespace titanite
