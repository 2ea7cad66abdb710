// One flag: a field of Settings, with its name, its limits and its line of help. It turns words into that field, and
// back.
#pragma once

#include <functional>
#include <variant>

#include "commands/flags/settings.h"

namespace titanite {

// A field that has one of a few values, each with its word.
struct Choice {
    std::vector<std::string> words;
    std::function<size_t()> chosen;  // past the end, if the value has no word
    std::function<void(size_t)> choose;
};

template <class T>
Choice one_of(T& field, const std::vector<std::pair<std::string, std::type_identity_t<T>>>& table) {
    Choice choice;
    std::vector<T> values;
    for (const auto& [word, value] : table) {
        choice.words.push_back(word);
        values.push_back(value);
    }
    choice.chosen = [&field, values] { return std::find(values.begin(), values.end(), field) - values.begin(); };
    choice.choose = [&field, values](size_t index) { field = values[index]; };
    return choice;
}
Choice one_of_names(std::string& field, const std::vector<std::string>& names);

// What a resumed run makes of a value that differs from its checkpoint's.
enum class OnResume {
    ignored,     // it changes no step
    noted,       // it changes the steps to come, which the user may well intend
    must_match,  // it decides what the weights or the place in the data mean
};

struct Flag {
    using Field = std::variant<bool*, int64_t*, double*, std::string*, std::optional<int64_t>*, std::optional<double>*,
                               std::optional<std::string>*, std::vector<std::string>*, Choice>;
    struct Range {
        double least = 0;
        double most = 0;
    };

    std::string name;  // without the dashes
    Field field;
    std::string value_name;  // in the help. FILE and DIR are made absolute when a config is written
    std::string help;
    Range range;  // for numbers
    OnResume on_resume = OnResume::ignored;
    std::string group;
    std::vector<Command> commands;

    bool is_switch() const { return std::holds_alternative<bool*>(field); }
    bool is_list() const { return std::holds_alternative<std::vector<std::string>*>(field); }
    bool is_path() const { return value_name == "FILE" || value_name == "DIR"; }
    const Choice* choice() const { return std::get_if<Choice>(&field); }
    bool belongs_to(Command command) const;

    // `place` names the flag, or the line of a config file, in errors.
    void set(const std::vector<std::string>& words, const std::string& place) const;
    std::vector<std::string> words() const;  // none if it has no value
};

}  // namespace titanite
