// Jinja's filters and tests, with transformers' `tojson`.
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <unordered_map>

#include "data/chat/jinja/builtins.h"
#include "data/chat/jinja/operators.h"
#include "data/chat/jinja/printing.h"
#include "data/chat/jinja/strings.h"

namespace titanite::jinja {
namespace {

using Filter = Value (*)(const Value& value, Arguments& arguments);
using Test = bool (*)(const Value& value, Arguments& arguments);

Value generator_of(std::vector<Value> items) { return List{std::move(items), List::Kind::generator}; }

template <class Number>
std::optional<Number> number_in(const Text& text) {
    const Text bare = strip(text, {}, Sides::both);
    const std::string_view digits = bare.bytes().substr(bare.bytes().starts_with('+') ? 1 : 0);
    Number number{};
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
    if (error == std::errc::result_out_of_range || (error == std::errc() && end != digits.end() && *end == '_'))
        unsupported("reading such a number");
    return error == std::errc() && end == digits.end() ? std::optional(number) : std::nullopt;
}

// Follows a path such as "function.name" or "0". None is the item itself.
Value pick(Value item, const Value& path) {
    if (path.text() == nullptr) return path.get<None>() != nullptr ? item : item_of(item, path);
    for (const Text& key : split(*path.text(), ".", -1)) {
        const bool is_index = key.size() > 0 && key.bytes().find_first_not_of("0123456789") == std::string::npos;
        item = item_of(item, is_index ? Value(*number_in<int64_t>(key)) : Value(key));
    }
    return item;
}

// What the filters that order items compare. Case counts only if asked.
struct SortKey {
    bool case_sensitive;
    Value path;

    SortKey(Arguments& arguments, size_t position)
        : case_sensitive(arguments.get(position, "case_sensitive", false).is_true()),
          path(arguments.get(position + 1, "attribute", None{})) {
        if (path.text() != nullptr && path.text()->bytes().find(',') != std::string::npos)
            unsupported("sorting by several attributes");
    }
    SortKey(bool by_case, Value by_path) : case_sensitive(by_case), path(std::move(by_path)) {}

    Value operator()(const Value& item) const {
        const Value key = pick(item, path);
        return key.text() != nullptr && !case_sensitive ? recase(*key.text(), Case::lower) : key;
    }
};

// --- Filters of lists

Value sorted(std::vector<Value> items, const SortKey& key, bool reverse) {
    const auto before = [&](const Value& a, const Value& b) { return reverse ? less(b, a) : less(a, b); };
    std::ranges::stable_sort(items, before, key);
    return List{std::move(items)};
}

Value sort_filter(const Value& value, Arguments& arguments) {
    return sorted(value.items(), SortKey(arguments, 1), arguments.get(0, "reverse", false).is_true());
}

std::vector<Value> entries_of(const Value& value) {
    if (value.dict() == nullptr) value.refuse("taken as a dict");
    std::vector<Value> entries;
    for (const auto& [key, item] : value.dict()->entries) entries.emplace_back(List{{key, item}, List::Kind::tuple});
    return entries;
}

Value dictsort_filter(const Value& value, Arguments& arguments) {
    const int64_t side = arguments.text_or_none(1, "by") == "value" ? 1 : 0;
    return sorted(entries_of(value), {arguments.get(0, "case_sensitive", false).is_true(), side},
                  arguments.get(2, "reverse", false).is_true());
}

Value unique_filter(const Value& value, Arguments& arguments) {
    const SortKey key_of(arguments, 0);
    Dict seen;
    std::vector<Value> kept;
    for (const Value& item : value.items()) {
        seen.set(key_of(item), true);
        if (seen.entries.size() > kept.size()) kept.push_back(item);
    }
    return generator_of(std::move(kept));
}

template <bool largest>
Value extreme_filter(const Value& value, Arguments& arguments) {
    return item_of(sorted(value.items(), SortKey(arguments, 0), largest), int64_t{0});
}

template <bool keep, bool by_attribute>
Value select_filter(const Value& value, Arguments& arguments) {
    const Value path = by_attribute ? arguments.require(0, "attribute") : None{};
    const auto test = arguments.text_or_none(by_attribute ? 1 : 0, "");
    const Arguments rest = arguments.take_rest(by_attribute ? 2 : 1);
    std::vector<Value> kept;
    for (const Value& item : value.is_true() ? value.items() : std::vector<Value>()) {
        const Value tested = pick(item, path);
        if ((test ? apply_test(*test, tested, rest) : tested.is_true()) == keep) kept.push_back(item);
    }
    return generator_of(std::move(kept));
}

Value map_filter(const Value& value, Arguments& arguments) {
    std::vector<Value> items = value.is_true() ? value.items() : std::vector<Value>();
    if (const auto filter = arguments.text_or_none(0, "")) {
        const Arguments rest = arguments.take_rest(1);
        if (filter == "map") unsupported("mapping `map`");
        for (Value& item : items) item = apply_filter(*filter, item, rest);
    } else {
        const Value& path = arguments.require(0, "attribute");
        const Value fallback = arguments.get(0, "default", None{});
        for (Value& item : items) {
            item = pick(item, path);
            if (!item.is_defined() && fallback.get<None>() == nullptr) item = fallback;
        }
    }
    return generator_of(std::move(items));
}

Value join_filter(const Value& value, Arguments& arguments) {
    const Value separator = arguments.get(0, "d", Undefined{}), path = arguments.get(1, "attribute", None{});
    Text out;
    bool first = true;
    for (const Value& item : value.items()) {
        if (!std::exchange(first, false)) print(separator, out);
        print(pick(item, path), out);
    }
    return out;
}

Value sum_filter(const Value& value, Arguments& arguments) {
    const Value path = arguments.get(0, "attribute", None{});
    Value total = arguments.get(1, "start", int64_t{0});
    for (const Value& item : value.items()) total = calculate("+", total, pick(item, path));
    return total;
}

Value reverse_filter(const Value& value, Arguments&) {
    const Value result = slice_of(value.text() != nullptr ? value : List{value.items()}, None{}, None{}, int64_t{-1});
    const bool was_generator = value.list() != nullptr && value.list()->kind == List::Kind::generator;
    return value.text() != nullptr || was_generator ? result : generator_of(result.items());
}

Value first_filter(const Value& value, Arguments&) {
    if (value.text() != nullptr) return item_of(value, int64_t{0});
    return item_of(List{value.items()}, int64_t{0});
}

Value last_filter(const Value& value, Arguments&) {
    return item_of(value.text() != nullptr ? value : List{value.items()}, length_of(value) - 1);
}

// --- Filters of strings and numbers

template <Case wanted>
Value case_filter(const Value& value, Arguments&) {
    return recase(printed(value), wanted);
}

// A number of spaces, or the text itself.
std::string indentation_of(const Value& width) {
    return std::string((width.text() != nullptr ? width : calculate("*", Text(" "), width)).as_text().bytes());
}

Value indent_filter(const Value& value, Arguments& arguments) {
    const std::string indentation = indentation_of(arguments.get(0, "width", int64_t{4}));
    const bool indents_first = arguments.get(1, "first", false).is_true();
    const bool indents_blank = arguments.get(2, "blank", false).is_true();
    const std::vector<Text> lines = split_lines(calculate("+", value, Text("\n")).as_text());
    Text out;
    for (size_t i = 0; i < lines.size(); i++) {
        if (i > 0) out.append("\n");
        if (i == 0 ? indents_first : indents_blank || lines[i].size() > 0) out.append(indentation);
        out.append(lines[i]);
    }
    out.is_markup = value.as_text().is_markup;
    return out;
}

Value tojson_filter(const Value& value, Arguments& arguments) {
    JsonStyle style{.ensure_ascii = arguments.get(0, "ensure_ascii", false).is_true(),
                    .sort_keys = arguments.get(3, "sort_keys", false).is_true()};
    if (const Value indent = arguments.get(1, "indent", None{}); indent.get<None>() == nullptr) {
        style.indent = indentation_of(indent);
        style.between_items = ",";
    }
    if (const Value separators = arguments.get(2, "separators", None{}); separators.get<None>() == nullptr) {
        style.between_items = item_of(separators, int64_t{0}).as_text().bytes();
        style.after_key = item_of(separators, int64_t{1}).as_text().bytes();
    }
    return to_json(value, style);
}

Value replace_filter(const Value& value, Arguments& arguments) {
    return replace(printed(value), printed(arguments.require(0, "old")).bytes(), printed(arguments.require(1, "new")),
                   arguments.get(2, "count", None{}).integer().value_or(-1));
}

Value format_filter(const Value& value, Arguments& arguments) {
    const Arguments all = arguments.take_rest(0);
    if (!all.named.empty()) unsupported("a format with names");
    return format_percent(printed(value), List{all.positional, List::Kind::tuple});
}

Value safe_filter(const Value& value, Arguments&) {
    Text text = printed(value);
    text.is_markup = true;
    return text;
}

Value default_filter(const Value& value, Arguments& arguments) {
    const Value fallback = arguments.get(0, "default_value", Text());
    const bool replaces_false = arguments.get(1, "boolean", false).is_true();
    return !value.is_defined() || (replaces_false && !value.is_true()) ? fallback : value;
}

std::optional<double> real_of(const Value& value) {
    if (!value.is_defined()) value.refuse("");
    return value.text() != nullptr ? number_in<double>(*value.text()) : value.number();
}

Value float_filter(const Value& value, Arguments& arguments) {
    const Value fallback = arguments.get(0, "default", 0.0);
    const std::optional<double> real = real_of(value);
    return real ? *real : fallback;
}

Value int_filter(const Value& value, Arguments& arguments) {
    Value fallback = arguments.get(0, "default", int64_t{0});
    if (const auto whole = value.text() != nullptr ? number_in<int64_t>(*value.text()) : value.integer()) return *whole;
    const std::optional<double> real = real_of(value);
    if (!real || std::isnan(*real)) return fallback;
    if (std::abs(*real) >= 0x1p63) unsupported("computing with an integer of over 64 bits");
    return static_cast<int64_t>(*real);
}

Value round_filter(const Value& value, Arguments& arguments) {
    const int64_t digits = arguments.get(0, "precision", int64_t{0}).as_integer();
    if (digits < 0 || digits > 20) unsupported("rounding to such a precision");
    if (value.get<double>() == nullptr) return value.as_integer();
    return *number_in<double>(Text(fmt::format("{:.{}f}", *value.get<double>(), digits)));
}

Value abs_filter(const Value& value, Arguments&) {
    return calculate("*", value, int64_t{less(value, int64_t{0}) ? -1 : 1});
}

Value length_filter(const Value& value, Arguments&) { return length_of(value); }
Value escape_filter(const Value& value, Arguments&) { return escape_html(printed(value)); }
Value list_filter(const Value& value, Arguments&) { return List{value.items()}; }
Value string_filter(const Value& value, Arguments&) { return value.text() != nullptr ? value : printed(value); }

Value items_filter(const Value& value, Arguments&) {
    return generator_of(value.is_defined() ? entries_of(value) : std::vector<Value>());
}

Value trim_filter(const Value& value, Arguments& arguments) {
    return strip(string_filter(value, arguments).as_text(), arguments.text_or_none(0, "chars"), Sides::both);
}

const std::unordered_map<std::string_view, Filter> filters{
    {"abs", abs_filter},
    {"capitalize", case_filter<Case::capitalize>},
    {"count", length_filter},
    {"d", default_filter},
    {"default", default_filter},
    {"dictsort", dictsort_filter},
    {"e", escape_filter},
    {"escape", escape_filter},
    {"first", first_filter},
    {"float", float_filter},
    {"format", format_filter},
    {"indent", indent_filter},
    {"int", int_filter},
    {"items", items_filter},
    {"join", join_filter},
    {"last", last_filter},
    {"length", length_filter},
    {"list", list_filter},
    {"lower", case_filter<Case::lower>},
    {"map", map_filter},
    {"max", extreme_filter<true>},
    {"min", extreme_filter<false>},
    {"reject", select_filter<false, false>},
    {"rejectattr", select_filter<false, true>},
    {"replace", replace_filter},
    {"reverse", reverse_filter},
    {"round", round_filter},
    {"safe", safe_filter},
    {"select", select_filter<true, false>},
    {"selectattr", select_filter<true, true>},
    {"sort", sort_filter},
    {"string", string_filter},
    {"sum", sum_filter},
    {"title", case_filter<Case::words>},
    {"tojson", tojson_filter},
    {"trim", trim_filter},
    {"unique", unique_filter},
    {"upper", case_filter<Case::upper>},
};

// --- Tests

template <class T>
bool has_type(const Value& value, Arguments&) {
    return value.get<T>() != nullptr;
}

bool is_integer(const Value& value, Arguments&) { return value.get<int64_t>() || value.get<BigInteger>(); }
bool is_number(const Value& value, Arguments&) { return value.get<BigInteger>() != nullptr || value.number(); }

// An undefined value has a length and can be looped over.
bool is_iterable(const Value& value, Arguments&) {
    return value.text() != nullptr || value.list() != nullptr || value.dict() != nullptr || !value.is_defined();
}

bool is_sequence(const Value& value, Arguments& arguments) {
    return is_iterable(value, arguments) && (value.list() == nullptr || value.list()->kind <= List::Kind::range);
}

bool is_same(const Value& value, Arguments& arguments) {
    const Value& other = arguments.require(0, "other");
    if (value.dict() != nullptr || value.list() != nullptr)
        return value.dict() == other.dict() && value.list() == other.list();
    if (value.text() != nullptr && other.text() != nullptr) unsupported("`sameas` between strings");
    return value.is_defined() && std::string_view(value.type_name()) == other.type_name() && equal(value, other);
}

bool leaves(const Value& value, const Value& divisor, int64_t remainder) {
    return equal(calculate("%", value, divisor), remainder);
}

template <Case wanted, Case other>
bool has_case(const Value& value, Arguments&) {
    const Text text = printed(value);
    return recase(text, wanted).bytes() == text.bytes() && recase(text, other).bytes() != text.bytes();
}

const std::unordered_map<std::string_view, Test> tests{
    {"boolean", has_type<bool>},
    {"callable", [](const Value& x, Arguments&) { return !x.is_defined() || (x.object() && x.object()->call); }},
    {"defined", [](const Value& x, Arguments&) { return x.is_defined(); }},
    {"divisibleby", [](const Value& x, Arguments& arguments) { return leaves(x, arguments.require(0, "num"), 0); }},
    {"even", [](const Value& x, Arguments&) { return leaves(x, int64_t{2}, 0); }},
    {"false", [](const Value& x, Arguments&) { return x.get<bool>() != nullptr && !x.is_true(); }},
    {"float", has_type<double>},
    {"integer", is_integer},
    {"iterable", is_iterable},
    {"lower", has_case<Case::lower, Case::upper>},
    {"mapping", [](const Value& x, Arguments&) { return x.dict() != nullptr; }},
    {"none", has_type<None>},
    {"number", is_number},
    {"odd", [](const Value& x, Arguments&) { return leaves(x, int64_t{2}, 1); }},
    {"sameas", is_same},
    {"sequence", is_sequence},
    {"string", [](const Value& x, Arguments&) { return x.text() != nullptr; }},
    {"true", [](const Value& x, Arguments&) { return x.get<bool>() != nullptr && x.is_true(); }},
    {"undefined", has_type<Undefined>},
    {"upper", has_case<Case::upper, Case::lower>},
};

const std::unordered_map<std::string_view, std::string_view> comparing_tests{
    {"==", "=="},         {"eq", "=="},      {"equalto", "=="}, {"!=", "!="}, {"ne", "!="}, {"<", "<"},
    {"lt", "<"},          {"lessthan", "<"}, {"<=", "<="},      {"le", "<="}, {">", ">"},   {"gt", ">"},
    {"greaterthan", ">"}, {">=", ">="},      {"ge", ">="},      {"in", "in"}};

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the filter counts in it what it takes
Value apply_filter(std::string_view name, const Value& value, Arguments arguments) {
    const auto filter = filters.find(name);
    if (filter == filters.end()) unsupported(fmt::format("the filter {:.80}", name));
    Value result = filter->second(value, arguments);
    arguments.check_all_taken(name);
    return result;
}

bool apply_test(std::string_view name, const Value& value, Arguments arguments) {
    const auto test = tests.find(name);
    if (test == tests.end() && !comparing_tests.contains(name)) unsupported(fmt::format("the test {:.80}", name));
    const bool result = test != tests.end() ? test->second(value, arguments)
                                            : compare(comparing_tests.at(name), value, arguments.require(0, "other"));
    arguments.check_all_taken(name);
    return result;
}

}  // namespace titanite::jinja
