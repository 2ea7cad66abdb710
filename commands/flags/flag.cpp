#include "commands/flags/flag.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "core/error.h"

namespace titanite {
namespace {

template <class T>
constexpr bool is_optional = false;
template <class T>
constexpr bool is_optional<std::optional<T>> = true;

// Not a number, if it is none.
double number_in(std::string_view text) {
    double value = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    return error == std::errc() && end == text.end() && value >= 0 ? value : std::nan("");
}

// 90, 90s, 30m, 1.5h, 2d or, as Slurm writes times, MM:SS, H:MM:SS or D-H:MM:SS.
double seconds_in(std::string_view text) {
    constexpr std::array units{1.0, 60.0, 3600.0, 86400.0};
    if (text.find(':') == std::string::npos) {
        const size_t unit = text.empty() ? std::string::npos : std::string_view("smhd").find(text.back());
        return unit == std::string::npos ? number_in(text) : units[unit] * number_in(text.substr(0, text.size() - 1));
    }
    double seconds = 0;
    size_t unit = 0;
    for (const char mark : {':', ':', '-'}) {
        const size_t at = text.rfind(mark);
        if (at == std::string::npos) break;
        seconds += units[unit++] * number_in(text.substr(at + 1));
        text = text.substr(0, at);
    }
    return seconds + units[unit] * number_in(text);
}

template <class T>
T parse(const Flag& flag, const std::string& word, const std::string& place) {
    if constexpr (std::is_same_v<T, bool>) {
        if (word != "true" && word != "false")
            throw InputError("{} must be true or false, not \"{:.80}\"", place, word);
        return word == "true";
    } else if constexpr (std::is_same_v<T, std::string>) {
        return word;
    } else if (flag.value_name == "TIME") {
        if (const double seconds = seconds_in(word); seconds <= flag.range.most) return static_cast<T>(seconds);
        throw InputError("{} must be a time such as 90 (seconds), 30m, 1.5h or 3:50:00, not \"{:.80}\"", place, word);
    } else {
        T value{};
        const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
        if (error != std::errc() || end != word.data() + word.size() ||
            !(value >= flag.range.least && value <= flag.range.most)) {
            throw InputError("{} must be a {}number from {} to {}, not \"{:.80}\"", place,
                             std::is_integral_v<T> ? "whole " : "", flag.range.least, flag.range.most, word);
        }
        return value;
    }
}

}  // namespace

Choice one_of_names(std::string& field, const std::vector<std::string>& names) {
    std::vector<std::pair<std::string, std::string>> table;
    table.reserve(names.size());
    for (const std::string& name : names) table.emplace_back(name, name);
    return one_of(field, table);
}

bool Flag::belongs_to(Command command) const {
    return std::find(commands.begin(), commands.end(), command) != commands.end();
}

void Flag::set(const std::vector<std::string>& words, const std::string& place) const {
    if (value_name == "FILE" && std::count(words.begin(), words.end(), "") > 0)
        throw InputError("{} has an empty file name", place);
    if (!is_list() && words.size() != 1) throw InputError("{} takes one value, not a list", place);
    std::visit(
        [&]<class Target>(const Target& target) {
            using T = std::remove_pointer_t<Target>;
            if constexpr (std::is_same_v<T, Choice>) {
                const auto found = std::ranges::find(target.words, words[0]);
                if (found == target.words.end())
                    throw InputError("{} must be one of {}, not \"{:.80}\"", place, fmt::join(target.words, ", "),
                                     words[0]);
                target.choose(found - target.words.begin());
            } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
                *target = words;
            } else if constexpr (is_optional<T>) {
                *target = parse<typename T::value_type>(*this, words[0], place);
            } else {
                *target = parse<T>(*this, words[0], place);
            }
        },
        field);
}

std::vector<std::string> Flag::words() const {
    return std::visit(
        []<class Source>(const Source& value) -> std::vector<std::string> {
            using T = std::remove_pointer_t<Source>;
            if constexpr (std::is_same_v<T, Choice>) {
                if (value.chosen() == value.words.size()) return {};
                return {value.words[value.chosen()]};
            } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
                return *value;
            } else if constexpr (is_optional<T>) {
                if (!*value) return {};
                return {fmt::to_string(**value)};
            } else {
                const std::string word = fmt::to_string(*value);
                if (word.empty()) return {};
                return {word};
            }
        },
        field);
}

}  // namespace titanite
