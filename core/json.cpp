#include "core/json.h"

#include <algorithm>
#include <cmath>

namespace titanite {
namespace {

constexpr int deepest_nesting = 200;  // copying and printing recurse

template <class T>
constexpr bool is_list = false;
template <class T>
constexpr bool is_list<std::vector<T>> = true;

template <class T>
bool holds(const Json& value) {
    if constexpr (is_list<T>) {
        return value.is_array() && std::all_of(value.begin(), value.end(), holds<typename T::value_type>);
    } else if constexpr (std::is_same_v<T, bool>) {
        return value.is_boolean();
    } else if constexpr (std::is_same_v<T, int64_t>) {  // 1e6 and 64.0 are whole numbers too
        if (!value.is_number()) return false;
        const auto number = value.get<double>();
        return number == std::floor(number) && std::abs(number) < 0x1p63;
    } else if constexpr (std::is_same_v<T, double>) {
        return value.is_number();
    } else {
        return value.is_string();
    }
}

template <class T>
constexpr const char* kind_of = "text";
template <>
constexpr const char* kind_of<bool> = "true or false";
template <>
constexpr const char* kind_of<int64_t> = "a whole number";
template <>
constexpr const char* kind_of<double> = "a number";
template <>
constexpr const char* kind_of<std::vector<int64_t>> = "a list of whole numbers";
template <>
constexpr const char* kind_of<std::vector<double>> = "a list of numbers";

}  // namespace

Json read_json(const fs::path& path) {
    const std::string text = read_file(path);
    const auto limit_depth = [&](int depth, Json::parse_event_t, const Json&) {
        if (depth > deepest_nesting) throw InputError("{}: nested over {} deep", path.string(), deepest_nesting);
        return true;
    };
    try {
        Json document = Json::parse(text, limit_depth);
        if (!document.is_object()) throw InputError("{}: expected a JSON object, in braces", path.string());
        return document;
    } catch (const Json::exception& error) {
        const std::string_view cause = error.what();  // "[json.exception.parse_error.101] parse error at line 3, ..."
        throw InputError("{}: not valid JSON: {:.300}", path.string(), cause.substr(cause.find(' ') + 1));
    }
}

void write_json(const fs::path& path, const Json& document) { write_file(path, document.dump(2) + "\n"); }

std::string json_line(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n"; }

bool JsonConfig::has(const std::string& key) const { return object_.contains(key) && !object_[key].is_null(); }

const Json& JsonConfig::at(const std::string& key) const {
    if (!has(key)) throw InputError("{} is missing", place(key));
    return object_[key];
}

JsonConfig JsonConfig::child(const std::string& key) const {
    if (!at(key).is_object()) throw InputError("{} must be an object, not {:.60}", place(key), at(key).dump());
    return {at(key), place(key) + "."};
}

template <class T>
T JsonConfig::get(const std::string& key) const {
    const Json& value = at(key);
    if (!holds<T>(value)) throw InputError("{} must be {}, not {:.60}", place(key), kind_of<T>, value.dump());
    return value.get<T>();
}

int64_t JsonConfig::count(const std::string& key, int64_t most, std::optional<int64_t> fallback) const {
    const auto value = fallback ? get<int64_t>(key, *fallback) : get<int64_t>(key);
    if (value < 1 || value > most) throw InputError("{} is {}, and must be from 1 to {}", place(key), value, most);
    return value;
}

double JsonConfig::positive(const std::string& key, std::optional<double> fallback) const {
    const double value = fallback ? get<double>(key, *fallback) : get<double>(key);
    if (value <= 0) throw InputError("{} is {}, and must be above 0", place(key), value);
    return value;
}

void JsonConfig::allow_only(const std::string& key, const std::vector<Json>& values) const {
    if (!has(key) || std::find(values.begin(), values.end(), at(key)) != values.end()) return;
    throw InputError("{} is {:.80}, which is not implemented; {}", place(key), at(key).dump(),
                     values.empty() ? "use a checkpoint without it" : "titanite has " + Json(values).dump());
}

template bool JsonConfig::get(const std::string&) const;
template int64_t JsonConfig::get(const std::string&) const;
template double JsonConfig::get(const std::string&) const;
template std::string JsonConfig::get(const std::string&) const;
template std::vector<int64_t> JsonConfig::get(const std::string&) const;
template std::vector<double> JsonConfig::get(const std::string&) const;

}  // namespace titanite
