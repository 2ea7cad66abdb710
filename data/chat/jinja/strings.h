// Python's operations on strings, for a Text.
#pragma once

#include <optional>

#include "data/chat/jinja/text.h"

namespace titanite::jinja {

bool is_python_space(int32_t character);
std::string utf8_of(int32_t character);

// The byte at which each character starts, and then the size.
std::vector<size_t> character_starts(std::string_view text);

// As std::string's, but in linear time.
size_t find_text(std::string_view text, std::string_view part, size_t from = 0);

// Without `characters` it strips spaces, and without a `separator` it splits at runs of them.
// A negative `most` is no limit.
enum class Sides { front, back, both };
Text strip(const Text& text, std::optional<std::string_view> characters, Sides sides);
std::vector<Text> split(const Text& text, std::optional<std::string_view> separator, int64_t most);
std::vector<Text> split_lines(const Text& text);
Text replace(const Text& text, std::string_view old, const Text& replacement, int64_t most);

// `title` is str.title(), for which any non-letter ends a word. `words` is Jinja's filter of that name.
enum class Case { lower, upper, capitalize, title, words };
Text recase(const Text& text, Case wanted);

Text escape_html(const Text& text);

}  // namespace titanite::jinja
