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

constexpr uint8_t digits_subtype = 1;

InputError syntax_error(std::string_view text, int64_t first_line, size_t byte, std::string_view parser_message) {
    const std::string_view before = text.substr(0, byte - 1);
    const std::string_view rest = text.substr(before.size());
    if (rest.starts_with("NaN") || rest.starts_with("Infinity")) parser_message = python_number;
    const int64_t lines = std::count(before.begin(), before.end(), '\n');
    if (lines == 0) return json_error(byte, parser_message);
    return json_error(byte - before.rfind('\n') - 1, parser_message, fmt::format(" of line {}", first_line + lines));
}

// Builds the value from the parser's events, which alone show a key that comes twice, and a number's digits.
class JsonBuilder {
public:
    JsonBuilder(std::string_view text, int64_t first_line) : text_(text), first_line_(first_line) {}

    bool null() { return add(nullptr); }
    bool boolean(bool value) { return add(value); }
    bool number_integer(int64_t value) { return add(value); }
    bool number_unsigned(uint64_t value) { return add(value); }
    bool number_float(double value, const std::string& digits) {
        const bool is_whole = digits.find_first_not_of("-0123456789") == digits.npos;
        return add(is_whole ? Json::binary({digits.begin(), digits.end()}, digits_subtype) : Json(value));
    }
    bool string(std::string& value) { return add(std::move(value)); }
    bool binary(Json::binary_t&) { return false; }

    bool start_object(size_t) { return open(); }
    bool start_array(size_t) { return open(); }
    bool key(std::string& name) {
        std::vector<std::string>& keys = open_.back().keys;
        check_json_limits(0, keys.size() + 1);
        if (std::ranges::count(keys, name) > 0)
            throw InputError("a JSON object has the same key twice, so one value would be lost; remove one");
        keys.push_back(std::move(name));
        return true;
    }
    bool end_array() { return close(std::move(open_.back().values)); }
    bool end_object() {  // made at its full size, since growing would copy what it holds
        auto& [keys, values] = open_.back();
        Json::object_t object;
        object.reserve(keys.size());
        for (size_t i = 0; i < keys.size(); i++) object.emplace_back(std::move(keys[i]), std::move(values[i]));
        return close(std::move(object));
    }

    bool parse_error(size_t byte, const std::string&, const Json::exception& error) {
        constexpr int number_overflow = 406;
        if (error.id == number_overflow) throw InputError("not valid JSON: a number is too large");
        throw syntax_error(text_, first_line_, byte, error.what());
    }

    Json take() { return std::move(open_[0].values[0]); }

private:
    struct Open {
        std::vector<std::string> keys;
        Json::array_t values;
    };

    bool add(Json value) {
        open_.back().values.push_back(std::move(value));
        return true;
    }
    bool open() {
        check_json_limits(open_.size(), 0);
        open_.emplace_back();
        return true;
    }
    bool close(Json value) {
        open_.pop_back();
        return add(std::move(value));
    }

    std::string_view text_;
    int64_t first_line_;
    std::vector<Open> open_{1};
};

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
    // The parser would take a zero byte for the end, and ignore what follows.
    if (const size_t zero = text.find('\0'); zero != text.npos)
        throw syntax_error(text, first_line, zero + 1, "a zero byte");
    JsonBuilder builder(text, first_line);
    Json::sax_parse(text.begin(), text.end(), &builder);
    return builder.take();
}

std::optional<std::string> big_integer_in(const Json& value) {
    if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) return value.dump();
    if (!value.is_binary() || is_bytes(value)) return std::nullopt;
    return std::string(value.get_binary().begin(), value.get_binary().end());
}

bool is_bytes(const Json& value) { return value.is_binary() && !value.get_binary().has_subtype(); }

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
