// Cuts a template into text, tags and the words inside tags, with the whitespace rules that transformers turns on:
// trim_blocks drops the newline after {% %} and {# #}, and lstrip_blocks the indentation before them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace titanite::jinja {

struct Token {
    // The brackets of tags, {{ }} {% and %}, are symbols.
    enum class Kind { text, name, string, number, symbol, end };

    Kind kind = Kind::end;
    std::string text;  // a string's is without quotes and escapes
    int line = 1;
};

// An error gives no place, and leaves its line in `line`.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace titanite::jinja
