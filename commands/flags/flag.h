// One flag: a field of Options, with its name, its limits and its line of help. It turns words into that field, and
// back.
#pragma once

#include <variant>

#include "commands/flags/options.h"

namespace titanite {

struct Flag {
    using Field = std::variant<bool*, int64_t*, double*, std::string*, std::optional<int64_t>*, std::optional<double>*,
                               std::optional<std::string>*, std::vector<std::string>*>;
    struct Range {
        double least = 0;
        double most = 0;
    };

    std::string name;  // without the dashes
    Field field;
    std::string value_name;  // in the help. FILE and DIR are made absolute when a config is written
    std::string help;
    Range range;                       // for numbers
    std::vector<std::string> choices;  // for words, if they are limited
    std::string group;
    std::vector<Command> commands;

    bool is_switch() const { return std::holds_alternative<bool*>(field); }
    bool is_list() const { return std::holds_alternative<std::vector<std::string>*>(field); }
    bool is_path() const { return value_name == "FILE" || value_name == "DIR"; }
    bool belongs_to(Command command) const;

    // `place` names the flag, or the line of a config file, in errors.
    void set(const std::vector<std::string>& words, const std::string& place) const;
    std::vector<std::string> words() const;  // none if it has no value
};

}  // namespace titanite
