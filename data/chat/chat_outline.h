// Reads a chat template without running it: what it can write, and what it asks.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace titanite {

struct TemplateOutline {
    // Stands in `output` for a value that comes from the chat, such as a role or a turn's content.
    static constexpr char value = '\1';

    // What all the branches write, one after another, except those that serve tools or number the images.
    std::string output;
    std::string strings;          // every string in the template, joined
    std::set<std::string> names;  // its variables, filters and keywords
    // The tests of `if` and of `for`. Each has a space round every word, and its strings in single quotes.
    std::vector<std::string> conditions;
};

TemplateOutline outline_template(std::string_view source, std::string_view eos_token);

}  // namespace titanite
