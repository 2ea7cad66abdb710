// Python's operators, and Jinja's ways of looking inside a value.
#pragma once

#include "data/chat/jinja/value.h"

namespace titanite::jinja {

bool equal(const Value& a, const Value& b);
bool less(const Value& a, const Value& b);

bool compare(std::string_view symbol, const Value& a, const Value& b);     // == != < <= > >= in, and "not in"
Value calculate(std::string_view symbol, const Value& a, const Value& b);  // + - * / // % ** ~

// a.b prefers a method to a key, and a['b'] a key to a method. What is missing is undefined.
Value attribute_of(const Value& owner, std::string_view name);
Value item_of(const Value& owner, const Value& key);
Value slice_of(const Value& owner, const Value& start, const Value& stop, const Value& step);

int64_t length_of(const Value& value);

}  // namespace titanite::jinja
