// Values as text, character for character as Python writes them.
#pragma once

#include "data/chat/jinja/value.h"

namespace titanite::jinja {

// Python's str().
void print(const Value& value, Text& out);
Text printed(const Value& value);

// json.dumps, which is what transformers gives templates as `tojson`.
struct JsonStyle {
    bool ensure_ascii = false;
    bool sort_keys = false;
    std::optional<std::string> indent;
    std::string between_items = ", ";
    std::string after_key = ": ";
};
Text to_json(const Value& value, const JsonStyle& style);

Text format_percent(const Text& pattern, const Value& values);  // '%s' % x
Text format_braces(const Text& pattern, Arguments arguments);   // '{}'.format(x)

}  // namespace titanite::jinja
