#include "data/json_text.h"

#include <limits>
#include <vector>

#include "core/json.h"

namespace titanite {
namespace {

constexpr size_t deepest_nesting = 200;  // copying and printing recurse
constexpr int64_t most_ordered_keys = 10'000;

// One quick pass before parsing. Whether the text is valid is the parser's business.
void check_limits(std::string_view text, int64_t most_keys) {
    std::vector<int64_t> keys;  // so far, in each open bracket
    bool in_string = false;
    for (size_t at = 0; at < text.size(); ++at) {
        const char letter = text[at];
        if (letter == '"') {
            in_string = !in_string;
        } else if (in_string) {
            at += letter == '\\' ? 1 : 0;
        } else if (letter == '{' || letter == '[') {
            keys.push_back(0);
            if (keys.size() > deepest_nesting) throw InputError("the JSON is nested over {} deep", deepest_nesting);
        } else if ((letter == '}' || letter == ']') && !keys.empty()) {
            keys.pop_back();
        } else if (letter == ':' && !keys.empty() && ++keys.back() > most_keys) {
            throw InputError("a JSON object has over {} keys", most_keys);
        }
    }
}

template <class Document>
Document parse(std::string_view text, int64_t most_keys) {
    check_limits(text, most_keys);
    // The parser would take a zero byte for the end, and ignore what follows.
    if (const size_t zero = text.find('\0'); zero != text.npos) {
        throw InputError("not valid JSON at byte {}: a zero byte", zero + 1);
    }
    try {
        return Document::parse(text);
    } catch (const Json::parse_error& error) {
        // "... while parsing value - CAUSE; last read: 'RAW DATA'"
        std::string_view cause = error.what();
        cause = cause.substr(0, cause.find("; last read"));
        if (const size_t dash = cause.find(" - "); dash != cause.npos) cause.remove_prefix(dash + 3);
        throw InputError("not valid JSON at byte {}: {}", error.byte, cause);
    } catch (const Json::out_of_range&) {
        throw InputError("not valid JSON: a number is too large");
    }
}

}  // namespace

Json parse_ordered_json(std::string_view text) { return parse<Json>(text, most_ordered_keys); }

nlohmann::json parse_large_json(std::string_view text) {
    return parse<nlohmann::json>(text, std::numeric_limits<int64_t>::max());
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
