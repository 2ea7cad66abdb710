#include "data/chat/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "data/chat/jinja/limits.h"
#include "data/chat/jinja/strings.h"
#include "data/tokenizer/unicode.h"

namespace titanite::jinja {
namespace {

bool is_digit(int32_t character) { return character >= '0' && character <= '9'; }

// Jinja reads any line ending as \n, and drops the last.
std::string with_plain_newlines(std::string_view source) {
    std::string text;
    for (size_t at = 0; at < source.size(); at++) {
        if (!source.substr(at).starts_with("\r\n")) text += source[at] == '\r' ? '\n' : source[at];
    }
    if (text.ends_with('\n')) text.pop_back();
    return text;
}

class Lexer {
public:
    Lexer(std::string_view source, int& line) : source_(source), rest_(source), line_(line) {}

    std::vector<Token> run() {
        while (!rest_.empty()) {
            size_t at = rest_.find('{');
            while (at != rest_.npos && rest_.substr(at + 1, 1).find_first_of("{%#") != 0) at = rest_.find('{', at + 1);
            take_text(std::min(at, rest_.size()));
            if (rest_.starts_with("{#")) {
                skip_comment();
            } else if (const size_t length = length_of_tag(rest_, "raw"); length > 0) {
                take_raw(length);
            } else if (!rest_.empty()) {
                take_tag();
            }
        }
        add(Token::Kind::end, "");
        return std::move(tokens_);
    }

private:
    void add(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

    std::string_view advance(size_t bytes) {
        const std::string_view taken = rest_.substr(0, bytes);
        line_ += static_cast<int>(std::ranges::count(taken, '\n'));
        rest_.remove_prefix(taken.size());
        return taken;
    }
    std::string_view advance_over(CharacterTest test) {
        return advance(rest_.size() - strip_front(rest_, test).size());
    }

    // --- Between tags

    // The text up to a tag. {%- takes all the space before it, and {% its indentation, unless it is written {%+.
    void take_text(size_t length) {
        std::string_view text = rest_.substr(0, length);
        const std::string_view tag = rest_.substr(length, 3);
        const bool starts_line = rest_.data() == source_.data() || rest_.data()[-1] == '\n';
        if (tag.size() == 3 && tag[2] == '-') {
            text = strip_back(text, is_python_space);
        } else if (!tag.empty() && tag[1] != '{' && !tag.ends_with('+')) {
            const size_t last_line = text.rfind('\n') + 1;
            if ((last_line > 0 || starts_line) && strip_front(text.substr(last_line), is_python_space).empty())
                text = text.substr(0, last_line);
        }
        if (!text.empty()) add(Token::Kind::text, text);
        advance(length);
    }

    // Likewise after a tag, where `sign` is the character before its closing bracket.
    void skip_after_tag(char sign, bool trims_newline) {
        if (sign == '-') {
            advance_over(is_python_space);
        } else if (trims_newline && sign != '+' && rest_.starts_with('\n')) {
            advance(1);
        }
    }

    void skip_comment() {
        advance(rest_.substr(2, 1).find_first_of("-+") == 0 ? 3 : 2);
        const size_t end = rest_.find("#}");
        if (end == rest_.npos) throw InputError("a comment is never closed");
        const char sign = end > 0 ? rest_[end - 1] : ' ';
        advance(end + 2);
        skip_after_tag(sign, true);
    }

    // Of {% word %} at the start of `text`, or 0.
    static size_t length_of_tag(std::string_view text, std::string_view word) {
        std::string_view rest = text;
        const auto take = [&](std::string_view part) {
            const bool found = rest.starts_with(part);
            if (found) rest.remove_prefix(part.size());
            return found;
        };
        if (!take("{%-") && !take("{%+") && !take("{%")) return 0;
        rest = strip_front(rest, is_python_space);
        if (!take(word)) return 0;
        rest = strip_front(rest, is_python_space);
        return take("-%}") || take("+%}") || take("%}") ? text.size() - rest.size() : 0;
    }

    void take_raw(size_t opening) {
        skip_after_tag(advance(opening)[opening - 3], false);
        size_t at = rest_.find("{%");
        while (at != rest_.npos && length_of_tag(rest_.substr(at), "endraw") == 0) at = rest_.find("{%", at + 1);
        if (at == rest_.npos) throw InputError("a raw block is never closed");
        take_text(at);
        const size_t closing = length_of_tag(rest_, "endraw");
        skip_after_tag(advance(closing)[closing - 3], true);
    }

    // --- Inside a tag

    void take_tag() {
        const bool is_block = rest_[1] == '%';
        const std::string_view closing = is_block ? "%}" : "}}";
        add(Token::Kind::symbol, advance(2));
        if (rest_.starts_with('-') || rest_.starts_with('+')) advance(1);
        for (int open_brackets = 0;;) {
            advance_over(is_python_space);
            if (rest_.empty()) throw InputError("a tag is never closed");
            const char sign = rest_[0];
            const size_t signs = sign == '-' || (sign == '+' && is_block) ? 1 : 0;
            if (open_brackets <= 0 && rest_.substr(signs).starts_with(closing)) {
                add(Token::Kind::symbol, closing);
                advance(signs + 2);
                return skip_after_tag(sign, is_block);
            }
            open_brackets += sign == '(' || sign == '[' || sign == '{' ? 1 : 0;
            open_brackets -= sign == ')' || sign == ']' || sign == '}' ? 1 : 0;
            take_word();
        }
    }

    void take_word() {
        if (rest_[0] == '"' || rest_[0] == '\'') return take_string();
        if (is_digit(rest_[0])) return take_number();
        if (is_word_character(first_character(rest_))) return add(Token::Kind::name, advance_over(is_word_character));
        for (const std::string_view symbol : {"//", "**", "==", "!=", ">=", "<="}) {
            if (rest_.starts_with(symbol)) return add(Token::Kind::symbol, advance(2));
        }
        if (std::string_view("+-*/%~[](){}<>=.:|,").find(rest_[0]) == rest_.npos)
            throw InputError("{} is not expected here", utf8_of(first_character(rest_)));
        add(Token::Kind::symbol, advance(1));
    }

    // In a.0.1 the numbers are indices.
    void take_number() {
        const auto in_number = [](int32_t character) { return is_digit(character) || character == '_'; };
        const bool is_index = rest_.data()[-1] == '.';
        std::string digits(advance_over(in_number));
        for (const std::string_view lead : {".", "e", "e-", "e+", "E", "E-", "E+"}) {
            if (is_index || !rest_.starts_with(lead) || !is_digit(first_character(rest_.substr(lead.size())))) continue;
            digits += advance(lead.size());
            digits += advance_over(in_number);
        }
        std::erase(digits, '_');
        add(Token::Kind::number, digits);
    }

    void take_string() {
        const char quote = advance(1)[0];
        std::string text;
        while (!rest_.starts_with(quote)) {
            if (rest_.size() < 2) throw InputError("a string is never closed");
            const char letter = advance(1)[0];
            text += letter == '\\' ? take_escape() : std::string(1, letter);
        }
        advance(1);
        add(Token::Kind::string, text);
    }

    // From after the backslash, as in Python. One that starts no escape stays.
    std::string take_escape() {
        if (const size_t at = std::string_view("\\'\"abfnrtv\n").find(rest_[0]); at != rest_.npos) {
            advance(1);
            return std::string(std::string_view("\\'\"\a\b\f\n\r\t\v").substr(at, 1));
        }
        if (rest_[0] == 'N' || (rest_[0] & 0x80) != 0) unsupported("this escape in a string");
        const size_t hex_digits = rest_[0] == 'x' ? 2 : rest_[0] == 'u' ? 4 : rest_[0] == 'U' ? 8 : 0;
        const std::string_view digits = hex_digits > 0 ? rest_.substr(1, hex_digits) : rest_.substr(0, 3);
        uint32_t character = 0;
        const size_t read =
            std::from_chars(digits.begin(), digits.end(), character, hex_digits > 0 ? 16 : 8).ptr - digits.begin();
        if (hex_digits == 0 && read == 0) return "\\";
        if (read < hex_digits || character > 0x10ffff || (character >= 0xd800 && character < 0xe000))
            throw InputError("an escape in a string is not a character");
        advance(read + (hex_digits > 0 ? 1 : 0));
        return utf8_of(static_cast<int32_t>(character));
    }

    std::string_view source_;
    std::string_view rest_;
    int& line_;
    std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) {
    if (source.size() > longest_template) throw InputError("it is over {} MiB long", longest_template >> 20);
    check_utf8(source);
    return Lexer(with_plain_newlines(source), line).run();
}

}  // namespace titanite::jinja
