// What a template finds ready: methods, filters, tests and functions. One that is not here is an error.
#pragma once

#include <ctime>

#include "data/chat/jinja/value.h"

namespace titanite::jinja {

// Nothing if Python's type has no method of that name.
std::optional<Value> method_of(const Value& owner, std::string_view name);

Value apply_filter(std::string_view name, const Value& value, Arguments arguments);  // value | name(arguments)
bool apply_test(std::string_view name, const Value& value, Arguments arguments);     // value is name(arguments)

// Undefined for other names. `namespace` is the interpreter's.
Value global_function(std::string_view name, std::time_t now);
Dict dict_of(Arguments& arguments);  // dict(other, key=value)

}  // namespace titanite::jinja
