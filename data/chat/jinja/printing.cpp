#include "data/chat/jinja/printing.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "data/chat/jinja/operators.h"
#include "data/chat/jinja/strings.h"
#include "data/tokenizer/unicode.h"

namespace titanite::jinja {
namespace {

std::string real_text(double value) {
    if (std::isnan(value)) return "nan";
    const std::string digits = fmt::format("{}", value);
    return digits.find_first_of(".ei") == digits.npos ? digits + ".0" : digits;
}

// `escape` gives a character's other spelling, or nothing if it stays. Printable ASCII other than quotes always does.
template <class Escape>
void write_quoted(const Text& text, std::string_view quote, const Escape& escape, Text& out) {
    out.append(quote);
    size_t done = 0;
    for (size_t at = 0; at < text.size(); at++) {
        const char byte = text.bytes()[at];
        if ((byte & 0xc0) == 0x80 || (byte >= ' ' && byte <= '~' && byte != '\\' && byte != quote[0])) continue;
        const int32_t character = first_character(text.bytes().substr(at));
        const size_t common = std::string_view("\n\r\t").find(byte);
        const std::string spelling = byte == '\\' || byte == quote[0] ? std::string{'\\', byte}
                                     : common != std::string::npos    ? std::string{'\\', "nrt"[common]}
                                                                      : escape(character);
        if (spelling.empty()) continue;
        out.append(text, done, at);
        out.append(spelling, text.origin(at));
        done = at + utf8_of(character).size();
    }
    out.append(text, done, text.size());
    out.append(quote);
}

std::string python_escape(int32_t character) {
    const utf8proc_category_t category = utf8proc_category(character);
    if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_SO) return "";
    if (character > 0xffff) return fmt::format("\\U{:08x}", character);
    return character > 0xff ? fmt::format("\\u{:04x}", character) : fmt::format("\\x{:02x}", character);
}

std::string json_escape(int32_t character, bool ensure_ascii) {
    if (character == '\b' || character == '\f') return character == '\b' ? "\\b" : "\\f";
    if (character >= ' ' && !ensure_ascii) return "";
    if (character <= 0xffff) return fmt::format("\\u{:04x}", character);
    return fmt::format("\\u{:04x}\\u{:04x}", 0xd7c0 + (character >> 10), 0xdc00 + (character & 0x3ff));
}

// Python's repr(), which is how a list or a dict prints what it holds.
void represent(const Value& value, Text& out) {
    if (!value.is_defined()) return out.append("Undefined");
    if (value.text() == nullptr) return print(value, out);
    if (value.text()->is_markup) unsupported("printing a list or a dict that holds the result of `safe`");
    const std::string_view bytes = value.text()->bytes();
    const bool has_apostrophe_only = bytes.find('\'') != bytes.npos && bytes.find('"') == bytes.npos;
    write_quoted(*value.text(), has_apostrophe_only ? "\"" : "'", python_escape, out);
}

void write_json(const Value& value, const JsonStyle& style, int level, Text& out);

// A dict's entries, or a list's items with undefined keys.
void write_json_entries(std::vector<std::pair<Value, Value>> entries, std::string_view brackets, const JsonStyle& style,
                        int level, Text& out) {
    const auto start_line = [&](int indents) {
        if (!style.indent || entries.empty()) return;
        out.append("\n");
        for (int i = 0; i < indents; i++) out.append(*style.indent);
    };
    if (style.sort_keys && brackets == "{}") std::ranges::stable_sort(entries, less, &std::pair<Value, Value>::first);
    out.append(brackets.substr(0, 1));
    for (const auto& [key, item] : entries) {
        if (&key != &entries[0].first) out.append(style.between_items);
        start_line(level + 1);
        if (brackets == "{}") {
            if (key.list() != nullptr || key.dict() != nullptr) key.refuse("a key in JSON");
            write_json(key.text() != nullptr ? key : Value(to_json(key, {})), style, 0, out);
            out.append(style.after_key);
        }
        write_json(item, style, level + 1, out);
    }
    start_line(level);
    out.append(brackets.substr(1));
}

void write_json(const Value& value, const JsonStyle& style, int level, Text& out) {
    if (value.text() != nullptr) {
        const auto escape = [&](int32_t character) { return json_escape(character, style.ensure_ascii); };
        return write_quoted(*value.text(), "\"", escape, out);
    }
    if (value.dict() != nullptr) return write_json_entries(value.dict()->entries, "{}", style, level, out);
    if (value.list() != nullptr && value.list()->kind <= List::Kind::tuple) {
        std::vector<std::pair<Value, Value>> entries;
        for (const Value& item : value.list()->items) entries.emplace_back(Undefined{}, item);
        return write_json_entries(std::move(entries), "[]", style, level, out);
    }
    if (value.get<None>() != nullptr) return out.append("null");
    if (const auto* truth = value.get<bool>()) return out.append(*truth ? "true" : "false");
    if (const auto* real = value.get<double>(); real != nullptr && !std::isfinite(*real))
        return out.append(std::isnan(*real) ? "NaN" : *real > 0 ? "Infinity" : "-Infinity");
    if (value.get<BigInteger>() == nullptr && !value.number()) value.refuse("written as JSON");
    print(value, out);
}

}  // namespace

void print(const Value& value, Text& out) {
    if (value.text() != nullptr) return out.append(*value.text());
    if (!value.is_defined()) return;
    if (value.get<None>() != nullptr) return out.append("None");
    if (const auto* truth = value.get<bool>()) return out.append(*truth ? "True" : "False");
    if (const auto* whole = value.get<int64_t>()) return out.append(std::to_string(*whole));
    if (const auto* real = value.get<double>()) return out.append(real_text(*real));
    if (const auto* big = value.get<BigInteger>()) return out.append(*big->digits);
    if (const Dict* dict = value.dict()) {
        out.append("{");
        for (const auto& [key, item] : dict->entries) {
            if (&key != &dict->entries[0].first) out.append(", ");
            represent(key, out);
            out.append(": ");
            represent(item, out);
        }
        return out.append("}");
    }
    const List* list = value.list();
    if (list == nullptr || list->kind > List::Kind::tuple) unsupported(fmt::format("printing a {}", value.type_name()));
    const bool is_tuple = list->kind == List::Kind::tuple;
    out.append(is_tuple ? "(" : "[");
    for (const Value& item : list->items) {
        if (&item != list->items.data()) out.append(", ");
        represent(item, out);
    }
    out.append(!is_tuple ? "]" : list->items.size() == 1 ? ",)" : ")");
}

Text printed(const Value& value) {
    Text text;
    print(value, text);
    text.is_markup = value.text() != nullptr && value.text()->is_markup;
    return text;
}

Text to_json(const Value& value, const JsonStyle& style) {
    Text text;
    write_json(value, style, 0, text);
    return text;
}

Text format_percent(const Text& pattern, const Value& values) {
    if (pattern.is_markup) unsupported("formatting the result of `safe`");
    const bool is_tuple = values.list() != nullptr && values.list()->kind == List::Kind::tuple;
    const std::vector<Value> items = is_tuple ? values.items() : std::vector{values};
    auto item = items.begin();
    Text out;
    size_t done = 0;
    for (size_t at = 0; (at = pattern.bytes().find('%', done)) != std::string::npos; done = at + 2) {
        out.append(pattern, done, at);
        const std::string_view code = pattern.bytes().substr(at, 2);
        if (code == "%%") {
            out.append("%");
        } else if (item == items.end()) {
            throw InputError("a format has more fields than values");
        } else if (code == "%s" || (code == "%d" && item->get<int64_t>() != nullptr)) {
            print(*item++, out);
        } else if (code == "%r") {
            represent(*item++, out);
        } else {
            unsupported("a format other than %s, %r, and %d of an integer");
        }
    }
    if (item != items.end()) throw InputError("a format has fewer fields than values");
    out.append(pattern, done, pattern.size());
    return out;
}

Text format_braces(const Text& pattern, Arguments arguments) {
    const std::string_view bytes = pattern.bytes();
    Text out;
    size_t done = 0;
    size_t next = 0;
    for (size_t at = 0; (at = bytes.find_first_of("{}", done)) != bytes.npos;) {
        out.append(pattern, done, at);
        if (bytes.substr(at + 1).starts_with(bytes[at])) {
            out.append(pattern, at, at + 1);
            done = at + 2;
            continue;
        }
        const size_t close = bytes.find('}', at);
        if (close == bytes.npos || close == at) throw InputError("a format's braces do not match");
        const std::string_view field = bytes.substr(at + 1, close - at - 1);
        if (field.find_first_of(":!.[{") != field.npos) unsupported("a format other than {}, {0} and {name}");
        const bool numbered = field.size() == 1 && std::isdigit(static_cast<uint8_t>(field[0])) != 0;
        print(arguments.require(field.empty() ? next++ : numbered ? field[0] - '0' : field.npos, field), out);
        done = close + 1;
    }
    out.append(pattern, done, pattern.size());
    return out;
}

}  // namespace titanite::jinja
