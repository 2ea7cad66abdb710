#include "data/files/json_text.h"

#include <utf8proc.h>

#include <algorithm>
#include <vector>

#include "core/json.h"

namespace titanite {
namespace {

constexpr size_t deepest_nesting = 200;  // copying and printing recurse
constexpr size_t most_keys = 10'000;     // objects keep their order, so they are searched linearly

constexpr std::string_view python_number = "Python's NaN and Infinity are not JSON";

// One quick pass before parsing. Whether the text is valid is the parser's business. Returns the number of keys.
size_t scan_brackets(std::string_view text) {
    size_t all_keys = 0;
    std::vector<size_t> keys;  // so far, in each open bracket
    bool in_string = false;
    for (size_t at = 0; at < text.size(); ++at) {
        const char letter = text[at];
        if (letter == '"') {
            in_string = !in_string;
        } else if (in_string) {
            at += letter == '\\' ? 1 : 0;
        } else if (letter == '{' || letter == '[') {
            keys.push_back(0);
            check_json_limits(keys.size(), 0);
        } else if ((letter == '}' || letter == ']') && !keys.empty()) {
            keys.pop_back();
        } else if (letter == ':' && !keys.empty()) {
            check_json_limits(keys.size(), ++keys.back());
            ++all_keys;
        }
    }
    return all_keys;
}

size_t count_keys(const Json& value) {
    if (!value.is_structured()) return 0;
    size_t keys = value.is_object() ? value.size() : 0;
    for (const Json& item : value) keys += count_keys(item);
    return keys;
}

InputError syntax_error(std::string_view text, int64_t first_line, size_t byte, std::string_view parser_message) {
    const std::string_view before = text.substr(0, byte - 1);
    const std::string_view rest = text.substr(before.size());
    if (rest.starts_with("NaN") || rest.starts_with("Infinity")) parser_message = python_number;
    const int64_t lines = std::count(before.begin(), before.end(), '\n');
    if (lines == 0) return json_error(byte, parser_message);
    return json_error(byte - before.rfind('\n') - 1, parser_message, fmt::format(" of line {}", first_line + lines));
}

}  // namespace

void check_json_limits(size_t depth, size_t keys_in_object) {
    if (depth > deepest_nesting)
        throw InputError("the JSON is nested over {} deep, which is the limit; flatten it", deepest_nesting);
    if (keys_in_object > most_keys)
        throw InputError("a JSON object has over {} keys, which is the limit; remove some", most_keys);
}

// The message reads "... while parsing value - CAUSE; last read: 'RAW DATA'".
InputError json_error(size_t byte, std::string_view parser_message, std::string_view of_line) {
    std::string_view cause = parser_message.substr(0, parser_message.find("; last read"));
    if (const size_t dash = cause.find(" - "); dash != cause.npos) cause.remove_prefix(dash + 3);
    std::string_view advice = "correct it there";
    if (cause == python_number) {
        advice = "write null instead, as pandas' to_json does";
    } else if (cause.find("surrogate") != cause.npos) {
        cause = "half of a surrogate pair, as when text is cut inside an emoji";
        advice = "remove that \\u escape";
    } else if (cause.find("ill-formed UTF-8") != cause.npos) {
        cause = "a byte that is not UTF-8";
        advice = "convert to UTF-8, as with `iconv -f latin1 -t UTF-8`";
    }
    return InputError("not valid JSON at byte {}{}: {:.200}; {}", byte, of_line, cause, advice);
}

Json parse_json(std::string_view text, int64_t first_line) {
    const size_t keys = scan_brackets(text);
    // The parser would take a zero byte for the end, and ignore what follows.
    if (const size_t zero = text.find('\0'); zero != text.npos)
        throw syntax_error(text, first_line, zero + 1, "a zero byte");
    try {
        Json value = Json::parse(text);
        if (count_keys(value) < keys)
            throw InputError("a JSON object has the same key twice, so one value would be lost; remove one");
        return value;
    } catch (const Json::parse_error& error) {
        throw syntax_error(text, first_line, error.byte, error.what());
    } catch (const Json::out_of_range&) {
        throw InputError("not valid JSON: a number is too large");
    }
}

std::string python_json(const Json& value) {
    if (value.is_number_float()) {
        const std::string digits = fmt::format("{}", value.get<double>());
        return digits.find_first_of(".e") == digits.npos ? digits + ".0" : digits;
    }
    if (!value.is_structured()) return value.dump();
    std::string items;
    for (auto item = value.begin(); item != value.end(); ++item) {
        if (item != value.begin()) items += ", ";
        if (value.is_object()) items += Json(item.key()).dump() + ": ";
        items += python_json(*item);
    }
    return value.is_object() ? "{" + items + "}" : "[" + items + "]";
}

std::string excerpt(std::string_view text) {
    constexpr size_t longest = 80;
    std::string quoted = "\"";
    size_t at = 0;
    while (at < std::min(text.size(), longest)) {
        int32_t character = 0;
        const int64_t bytes = utf8proc_iterate(reinterpret_cast<const uint8_t*>(&text[at]),
                                               static_cast<int64_t>(text.size() - at), &character);
        const std::string_view letter = text.substr(at, std::max<int64_t>(bytes, 1));
        const utf8proc_category_t category = bytes < 0 ? UTF8PROC_CATEGORY_CN : utf8proc_category(character);
        const bool visible = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_SO;
        const std::string escaped = Json(letter).dump(-1, ' ', !visible, Json::error_handler_t::replace);
        quoted.append(escaped, 1, escaped.size() - 2);
        at += letter.size();
    }
    return quoted + (at < text.size() ? "\"..." : "\"");
}

}  // namespace titanite
