// The methods of Python's strings, lists and dicts, and the global functions.
#include <algorithm>
#include <array>
#include <unordered_map>

#include "data/chat/jinja/builtins.h"
#include "data/chat/jinja/operators.h"
#include "data/chat/jinja/printing.h"
#include "data/chat/jinja/strings.h"
#include "data/tokenizer/unicode.h"

namespace titanite::jinja {
namespace {

using Method = Value (*)(const Value& self, Arguments& arguments);
using Methods = std::unordered_map<std::string_view, Method>;

constexpr int64_t longest_range = 100'000;  // as in Jinja's sandbox
constexpr size_t no_place = std::string::npos;

// --- Strings

Value list_of_texts(std::vector<Text> texts) {
    return List{{std::make_move_iterator(texts.begin()), std::make_move_iterator(texts.end())}};
}

template <Sides sides>
Value strip_method(const Value& self, Arguments& arguments) {
    return strip(self.as_text(), arguments.text_or_none(0, "chars"), sides);
}

template <Case wanted>
Value case_method(const Value& self, Arguments&) {
    return recase(self.as_text(), wanted);
}

Value split_method(const Value& self, Arguments& arguments) {
    const auto separator = arguments.text_or_none(0, "sep");
    return list_of_texts(split(self.as_text(), separator, arguments.get(1, "maxsplit", int64_t{-1}).as_integer()));
}

Value reversed(const Value& value) { return slice_of(value, None{}, None{}, int64_t{-1}); }

// What starts from the right is what starts from the left, in a mirror.
Value rsplit_method(const Value& self, Arguments& arguments) {
    Arguments mirrored;
    const Value separator = arguments.get(0, "sep", None{});
    mirrored.positional = {separator.text() != nullptr ? reversed(separator) : separator,
                           arguments.get(1, "maxsplit", int64_t{-1})};
    std::vector<Value> parts = reversed(split_method(reversed(self), mirrored)).items();
    std::ranges::transform(parts, parts.begin(), reversed);
    return List{std::move(parts)};
}

template <bool from_right>
size_t place_of(const Value& self, const Value& part) {
    if (!from_right) return find_text(self.as_text().bytes(), part.as_text().bytes());
    const size_t at = place_of<false>(reversed(self), reversed(part));
    return at == no_place ? at : self.as_text().size() - at - part.as_text().size();
}

template <bool from_right>
Value find_method(const Value& self, Arguments& arguments) {
    const size_t at = place_of<from_right>(self, arguments.require(0, "sub"));
    return at == no_place ? -1 : length_of(self.as_text().slice(0, at));
}

template <bool from_right>
Value partition_method(const Value& self, Arguments& arguments) {
    const Text& text = self.as_text();
    const Value& separator = arguments.require(0, "sep");
    const size_t found = place_of<from_right>(self, separator);
    const size_t at = found != no_place ? found : from_right ? 0 : text.size();
    const size_t end = found != no_place ? at + separator.as_text().size() : at;
    return List{{text.slice(0, at), text.slice(at, end), text.slice(end, text.size())}, List::Kind::tuple};
}

bool has_affix(const Value& self, const Value& affix, bool at_end) {
    const std::string_view text = self.as_text().bytes(), part = affix.as_text().bytes();
    Budget::spend_bytes(part.size());
    return at_end ? text.ends_with(part) : text.starts_with(part);
}

template <bool at_end>
Value affix_method(const Value& self, Arguments& arguments) {
    const Value& given = arguments.require(0, "prefix");
    if (given.list() == nullptr || given.list()->kind != List::Kind::tuple) return has_affix(self, given, at_end);
    return std::ranges::any_of(given.items(), [&](const Value& affix) { return has_affix(self, affix, at_end); });
}

template <bool at_end>
Value remove_affix_method(const Value& self, Arguments& arguments) {
    const Value& affix = arguments.require(0, "prefix");
    const size_t cut = has_affix(self, affix, at_end) ? affix.as_text().size() : 0;
    return self.as_text().slice(at_end ? 0 : cut, self.as_text().size() - (at_end ? cut : 0));
}

Value replace_method(const Value& self, Arguments& arguments) {
    return replace(self.as_text(), arguments.require(0, "old").as_text().bytes(), arguments.require(1, "new").as_text(),
                   arguments.get(2, "count", int64_t{-1}).as_integer());
}

Value join_method(const Value& self, Arguments& arguments) {
    Text out;
    bool first = true;
    for (const Value& item : arguments.require(0, "iterable").items()) {
        if (!std::exchange(first, false)) out.append(self.as_text());
        out.append(item.as_text());
    }
    return out;
}

Value count_method(const Value& self, Arguments& arguments) {
    const Value& wanted = arguments.require(0, "value");
    if (self.text() != nullptr) return std::ssize(split(*self.text(), wanted.as_text().bytes(), -1)) - 1;
    return std::ranges::count_if(self.items(), [&](const Value& item) { return equal(item, wanted); });
}

Value index_method(const Value& self, Arguments& arguments) {
    if (self.text() != nullptr) {
        if (Value at = find_method<false>(self, arguments); at.as_integer() >= 0) return at;
    } else {
        const Value& wanted = arguments.require(0, "value");
        for (int64_t at = 0; at < length_of(self); at++) {
            if (equal(self.list()->items[at], wanted)) return at;
        }
    }
    throw InputError("index() finds no such value");
}

Value isdigit_method(const Value& self, Arguments&) {
    const std::string_view text = self.as_text().bytes();
    if (length_of(self) != std::ssize(text)) unsupported("isdigit() beyond ASCII");
    return !text.empty() && text.find_first_not_of("0123456789") == no_place;
}

Value isspace_method(const Value& self, Arguments&) {
    return self.is_true() && strip(self.as_text(), {}, Sides::front).size() == 0;
}

// A null method is one that Python has. It is listed so that `x.name is defined` has the right answer.
const Methods string_methods = [] {
    Methods methods{
        {"capitalize", case_method<Case::capitalize>},
        {"count", count_method},
        {"endswith", affix_method<true>},
        {"find", find_method<false>},
        {"format",
         [](const Value& self, Arguments& all) -> Value { return format_braces(self.as_text(), all.take_rest(0)); }},
        {"index", index_method},
        {"isdigit", isdigit_method},
        {"isspace", isspace_method},
        {"join", join_method},
        {"lower", case_method<Case::lower>},
        {"lstrip", strip_method<Sides::front>},
        {"partition", partition_method<false>},
        {"removeprefix", remove_affix_method<false>},
        {"removesuffix", remove_affix_method<true>},
        {"replace", replace_method},
        {"rfind", find_method<true>},
        {"rpartition", partition_method<true>},
        {"rsplit", rsplit_method},
        {"rstrip", strip_method<Sides::back>},
        {"split", split_method},
        {"splitlines", [](const Value& self, Arguments&) { return list_of_texts(split_lines(self.as_text())); }},
        {"startswith", affix_method<false>},
        {"strip", strip_method<Sides::both>},
        {"title", case_method<Case::title>},
        {"upper", case_method<Case::upper>},
    };
    for (const char* name :
         {"casefold",  "center",       "encode",  "expandtabs", "format_map",  "isalnum", "isalpha", "isascii",
          "isdecimal", "isidentifier", "islower", "isnumeric",  "isprintable", "istitle", "isupper", "ljust",
          "maketrans", "rindex",       "rjust",   "swapcase",   "translate",   "zfill"})
        methods[name] = nullptr;
    return methods;
}();

// --- Lists and dicts. The sandbox hides the methods that would change them.

Value copy_method(const Value& self, Arguments&) { return self; }

Value get_method(const Value& self, Arguments& arguments) {
    const Value* found = self.dict()->find(arguments.require(0, "key"));
    const Value fallback = arguments.get(1, "", None{});
    return found != nullptr ? *found : fallback;
}

template <bool keys, bool values>
Value view_method(const Value& self, Arguments&) {
    List view{.kind = List::Kind::view};
    for (const auto& [key, value] : self.dict()->entries)
        view.items.push_back(keys && values ? List{{key, value}, List::Kind::tuple} : keys ? key : value);
    return view;
}

const Methods list_methods{{"copy", copy_method}, {"count", count_method}, {"index", index_method}};
const Methods dict_methods{{"copy", copy_method},
                           {"fromkeys", nullptr},
                           {"get", get_method},
                           {"items", view_method<true, true>},
                           {"keys", view_method<true, false>},
                           {"values", view_method<false, true>}};

bool would_change(const Value& owner, std::string_view name) {
    constexpr std::array of_dicts{"clear", "pop", "popitem", "setdefault", "update"};
    constexpr std::array of_lists{"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"};
    return owner.dict() != nullptr ? std::ranges::count(of_dicts, name) > 0
                                   : owner.list() != nullptr && std::ranges::count(of_lists, name) > 0;
}

// --- Functions

Value range_function(Arguments& arguments) {
    const bool has_start = arguments.positional.size() > 1;
    const int64_t start = has_start ? arguments.require(0, "start").as_integer() : 0;
    const int64_t stop = arguments.require(has_start ? 1 : 0, "stop").as_integer();
    const int64_t step = arguments.get(2, "", int64_t{1}).as_integer();
    if (step == 0) throw InputError("a range's step is 0");
    List range{.kind = List::Kind::range};
    for (__int128 at = start; step > 0 ? at < stop : at > stop; at += step) {
        if (std::ssize(range.items) == longest_range) throw InputError("a range has over {} items", longest_range);
        range.items.emplace_back(static_cast<int64_t>(at));
    }
    return range;
}

Value format_time(std::time_t time, Arguments& arguments) {
    const std::string format(arguments.require(0, "format").as_text().bytes());
    if (find_text(format, "%f") != no_place) unsupported("%f in strftime_now");
    std::tm local{};
    localtime_r(&time, &local);
    std::array<char, 1024> text{};
    const std::string_view result(text.data(), std::strftime(text.data(), text.size(), format.c_str(), &local));
    if (result.empty() && !format.empty()) unsupported("this format in strftime_now");
    check_utf8(result);
    return Text(result);
}

}  // namespace

std::optional<Value> method_of(const Value& owner, std::string_view name) {
    if (would_change(owner, name)) return Undefined{"a method that changes a list or a dict"};
    const Methods* methods = owner.text() != nullptr                                            ? &string_methods
                             : owner.dict() != nullptr                                          ? &dict_methods
                             : owner.list() != nullptr && owner.list()->kind < List::Kind::view ? &list_methods
                                                                                                : nullptr;
    if (methods == nullptr) return std::nullopt;
    const auto found = methods->find(name);
    if (found == methods->end()) return std::nullopt;
    const auto call = [owner, entry = &*found](Arguments& arguments) {
        const bool would_escape =
            entry->second == replace_method || entry->second == join_method || entry->first == "format";
        if (entry->second == nullptr || (would_escape && owner.as_text().is_markup))
            unsupported(fmt::format("the method {}", entry->first));
        return entry->second(owner, arguments);
    };
    return function_value(call, owner.depth());
}

Dict dict_of(Arguments& arguments) {
    Dict dict;
    if (const Value* other = arguments.find(0, "")) {
        if (other->dict() == nullptr) unsupported("making a dict of anything but a dict");
        Budget::spend(other->dict()->entries.size());
        dict.entries = other->dict()->entries;
    }
    for (const auto& [name, value] : arguments.named) dict.set(Text(name), arguments.require(no_place, name));
    return dict;
}

Value global_function(std::string_view name, std::time_t now) {
    if (name == "range") return function_value(range_function);
    if (name == "dict") return function_value(dict_of);
    if (name == "strftime_now") return function_value([now](Arguments& all) { return format_time(now, all); });
    if (name == "raise_exception") {
        return function_value([](Arguments& arguments) -> Value {
            throw InputError("the template refuses it: {:.500}", printed(arguments.require(0, "message")).bytes());
        });
    }
    for (const char* other : {"cycler", "joiner", "lipsum", "self", "varargs", "kwargs"}) {
        if (name == other) unsupported(name);
    }
    return Undefined{name};
}

}  // namespace titanite::jinja
