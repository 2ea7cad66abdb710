#include "data/json_text.h"

#include <vector>

#include "core/json.h"

namespace titanite {
namespace {

constexpr size_t deepest_nesting = 200;  // copying and printing recurse
constexpr size_t most_keys = 10'000;     // objects keep their order, so they are searched linearly

// One quick pass before parsing. Whether the text is valid is the parser's business.
void scan_brackets(std::string_view text) {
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
        }
    }
}

}  // namespace

void check_json_limits(size_t depth, size_t keys_in_object) {
    if (depth > deepest_nesting) throw InputError("the JSON is nested over {} deep", deepest_nesting);
    if (keys_in_object > most_keys) throw InputError("a JSON object has over {} keys", most_keys);
}

// The message reads "... while parsing value - CAUSE; last read: 'RAW DATA'".
InputError json_error(size_t byte, std::string_view parser_message) {
    std::string_view cause = parser_message.substr(0, parser_message.find("; last read"));
    if (const size_t dash = cause.find(" - "); dash != cause.npos) cause.remove_prefix(dash + 3);
    return InputError("not valid JSON at byte {}: {:.200}", byte, cause);
}

Json parse_json(std::string_view text) {
    scan_brackets(text);
    // The parser would take a zero byte for the end, and ignore what follows.
    if (const size_t zero = text.find('\0'); zero != text.npos) throw json_error(zero + 1, "a zero byte");
    try {
        return Json::parse(text);
    } catch (const Json::parse_error& error) {
        throw json_error(error.byte, error.what());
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
    const std::string quoted = Json(text.substr(0, longest)).dump(-1, ' ', true, Json::error_handler_t::replace);
    return text.size() > longest ? quoted + "..." : quoted;
}

}  // namespace titanite
