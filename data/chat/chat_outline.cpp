#include "data/chat/chat_outline.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>

namespace titanite {
namespace {

constexpr std::string_view spaces = " \t\r\n";

struct Word {
    enum class Kind { name, string, sign };

    Kind kind;
    std::string text;

    bool is(std::string_view wanted) const { return kind != Kind::string && text == wanted; }
};

// {{ output }}, {% statement %}, or the text between them, which is the output of one string.
struct Tag {
    bool is_statement = false;
    std::vector<Word> words;
};

// --- From Jinja's syntax to tags. Each function takes what it reads off the front of `source`.

bool in_name(char letter) { return std::isalnum(static_cast<uint8_t>(letter)) != 0 || letter == '_'; }

std::string_view take(std::string_view& source, size_t count) {
    const std::string_view front = source.substr(0, count);
    source.remove_prefix(front.size());
    return front;
}

Word take_string(std::string_view& source) {
    const std::string_view quote = take(source, 1);
    std::string text;
    while (!source.empty() && !source.starts_with(quote)) {
        const std::string_view item = take(source, source[0] == '\\' ? 2 : 1);
        const size_t escape = item.size() == 2 ? std::string_view("ntr\\'\"").find(item[1]) : item.npos;
        text += escape == item.npos ? item : std::string_view("\n\t\r\\'\"").substr(escape, 1);
    }
    take(source, 1);
    return {Word::Kind::string, text};
}

Word take_word(std::string_view& source) {
    if (source[0] == '\'' || source[0] == '"') return take_string(source);
    const size_t letters = std::find_if_not(source.begin(), source.end(), in_name) - source.begin();
    if (letters > 0) return {Word::Kind::name, std::string(take(source, letters))};
    return {Word::Kind::sign, std::string(take(source, source.starts_with("==") || source.starts_with("!=") ? 2 : 1))};
}

// A minus inside a tag's bracket strips the white space outside it. transformers also has Jinja drop the indent
// before a statement or a comment, and the newline after.
Tag take_text(std::string_view& source, bool at_line_start) {
    const auto opens_tag = [](char a, char b) { return a == '{' && (b == '{' || b == '%' || b == '#'); };
    const size_t end = std::adjacent_find(source.begin(), source.end(), opens_tag) - source.begin();
    std::string_view text = take(source, end);
    if (source.size() > 2 && source[2] == '-') {
        text = text.substr(0, text.find_last_not_of(spaces) + 1);
    } else if (source.starts_with("{%") || source.starts_with("{#")) {
        const std::string_view unindented = text.substr(0, text.find_last_not_of(" \t") + 1);
        if (unindented.empty() ? at_line_start : unindented.ends_with('\n')) text = unindented;
    }
    return {false, {{Word::Kind::string, std::string(text)}}};
}

Tag take_tag(std::string_view& source) {
    const char kind = take(source, 2)[1];
    const std::string close = {kind == '{' ? '}' : kind, '}'};
    Tag tag{kind == '%', {}};
    if (source.starts_with('-')) take(source, 1);
    while (!source.empty() && !source.starts_with(close) && !source.starts_with("-" + close)) {
        if (kind == '#' || spaces.find(source[0]) != spaces.npos) {
            take(source, 1);
        } else {
            tag.words.push_back(take_word(source));
        }
    }
    if (source.starts_with('-')) {
        take(source, source.find_first_not_of(spaces, 3));
    } else {
        take(source, kind != '{' && source.starts_with(close + "\n") ? 3 : 2);
    }
    return tag;
}

std::vector<Tag> read_tags(std::string text) {
    std::erase(text, '\r');
    if (text.ends_with('\n')) text.pop_back();
    std::vector<Tag> tags;
    for (std::string_view source = text; !source.empty();) {
        tags.push_back(take_text(source, source.size() == text.size() || source.data()[-1] == '\n'));
        if (!source.empty()) tags.push_back(take_tag(source));
    }
    return tags;
}

// --- From tags to the outline

class Outliner {
public:
    explicit Outliner(std::string_view eos_token)
        : constants_{{"bos_token", ""}, {"eos_token", std::string(eos_token)}} {}

    void read(const Tag& tag) {
        for (const Word& word : tag.words) {
            if (word.kind == Word::Kind::name) outline_.names.insert(word.text);
            if (word.kind == Word::Kind::string) outline_.strings += word.text;
        }
        if (!tag.is_statement) {
            write(tag.words);
        } else if (!tag.words.empty()) {
            read_statement(tag.words[0].text, std::span(tag.words).subspan(1));
        }
    }

    const TemplateOutline& outline() const { return outline_; }

private:
    void read_statement(const std::string& keyword, std::span<const Word> rest) {
        if (keyword == "if" || keyword == "for" || keyword == "macro") skipping_.push_back(false);
        if (keyword == "set") assign(rest);
        if (skipping_.empty()) return;
        if (keyword == "if" || keyword == "elif" || keyword == "for" || keyword == "macro") {
            const std::string condition = spell(rest);
            if (keyword != "macro") outline_.conditions.push_back(condition);
            const bool aside =
                condition.find("tool") != condition.npos || condition.find("vision_id") != condition.npos;
            skipping_.back() = aside && !condition.starts_with(" not ");
        }
        if (keyword == "else") skipping_.back() = false;
        if (keyword == "endif" || keyword == "endfor" || keyword == "endmacro") skipping_.pop_back();
    }

    // A string is written where its variable is used. Anything longer counts as written here.
    void assign(std::span<const Word> words) {
        const auto equals = std::find_if(words.begin(), words.end(), [](const Word& word) { return word.is("="); });
        if (equals == words.end() || skipping()) return;
        const std::span<const Word> value(equals + 1, words.end());
        if (value.size() == 1 && value[0].kind == Word::Kind::string) {
            if (!value[0].text.empty()) constants_[words[0].text] = value[0].text;
        } else {
            write(value);
        }
    }

    void write(std::span<const Word> words) {
        if (skipping()) return;
        std::vector<bool> hidden;  // for each open bracket: whether it holds an index or a call's arguments
        for (size_t at = 0; at < words.size(); ++at) {
            const Word& word = words[at];
            const Word before = at > 0 ? words[at - 1] : Word{Word::Kind::sign, "+"};
            const bool inside = !hidden.empty() && hidden.back();
            if (word.is("(") || word.is("[") || word.is("{")) {
                hidden.push_back(inside || !word.is("(") || before.kind == Word::Kind::name);
            } else if (word.is(")") || word.is("]") || word.is("}")) {
                if (!hidden.empty()) hidden.pop_back();
            } else if (!inside && word.kind != Word::Kind::sign && !before.is("==") && !before.is("!=")) {
                write_operand(word, before.is("."));
            }
        }
    }

    void write_operand(const Word& word, bool is_member) {
        std::string& output = outline_.output;
        if (word.kind == Word::Kind::string) {
            output += word.text;
        } else if (!is_member && constants_.contains(word.text)) {
            output += constants_[word.text];
        } else if (!output.ends_with(TemplateOutline::value)) {
            output += TemplateOutline::value;
        }
    }

    static std::string spell(std::span<const Word> words) {
        std::string text = " ";
        for (const Word& word : words)
            text += word.kind == Word::Kind::string ? "'" + word.text + "' " : word.text + " ";
        return text;
    }

    bool skipping() const { return std::find(skipping_.begin(), skipping_.end(), true) != skipping_.end(); }

    TemplateOutline outline_;
    std::map<std::string, std::string> constants_;
    std::vector<bool> skipping_;  // for each open block
};

}  // namespace

TemplateOutline outline_template(std::string_view source, std::string_view eos_token) {
    Outliner outliner(eos_token);
    for (const Tag& tag : read_tags(std::string(source))) outliner.read(tag);
    return outliner.outline();
}

}  // namespace titanite
