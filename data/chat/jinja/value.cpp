#include "data/chat/jinja/value.h"

#include <algorithm>
#include <array>

#include "data/chat/jinja/operators.h"
#include "data/chat/jinja/strings.h"

namespace titanite::jinja {
namespace {

// Printing, comparing and freeing a value all recurse.
int depth_above(int inner) {
    if (inner >= deepest_nesting) throw InputError("a value is nested over {} deep, which is the limit", inner);
    return inner + 1;
}

}  // namespace

Value::Value(List list) {
    Budget::spend(list.items.size() + 1);
    for (const Value& item : list.items) list.depth = std::max(list.depth, depth_above(item.depth()));
    held_ = std::make_shared<const List>(std::move(list));
}

Value::Value(Dict dict) {
    for (const auto& [key, value] : dict.entries)
        dict.depth = std::max({dict.depth, depth_above(key.depth()), depth_above(value.depth())});
    held_ = std::make_shared<const Dict>(std::move(dict));
}

Value function_value(std::function<Value(Arguments&)> call, int depth) {
    return std::make_shared<Object>(Object{.call = std::move(call), .depth = depth_above(depth)});
}

std::optional<int64_t> Value::integer() const {
    if (const auto* truth = get<bool>()) return *truth ? 1 : 0;
    if (const auto* whole = get<int64_t>()) return *whole;
    return std::nullopt;
}

std::optional<double> Value::number() const {
    if (get<BigInteger>() != nullptr) unsupported("computing with an integer of over 64 bits");
    if (const auto* real = get<double>()) return *real;
    if (const auto whole = integer()) return static_cast<double>(*whole);
    return std::nullopt;
}

const Text& Value::as_text() const {
    if (text() == nullptr) refuse("used as a string");
    return *text();
}

int64_t Value::as_integer() const {
    if (!integer()) refuse("used as an integer");
    return *integer();
}

void Value::refuse(std::string_view use) const {
    if (const auto* undefined = get<Undefined>()) throw InputError("{} is undefined", undefined->name);
    throw InputError("a value of type {} cannot be {}", type_name(), use);
}

bool Value::is_true() const {
    if (text() != nullptr) return text()->size() > 0;
    if (list() != nullptr) return !list()->items.empty() || list()->kind == List::Kind::generator;
    if (dict() != nullptr) return !dict()->entries.empty();
    return object() != nullptr || get<BigInteger>() != nullptr || number().value_or(0) != 0;
}

const char* Value::type_name() const {
    if (object() != nullptr) return object()->type;
    if (list() != nullptr)
        return std::array{"list", "tuple", "range", "dict view", "generator"}[static_cast<int>(list()->kind)];
    return std::array{"undefined", "none", "bool", "int", "float", "int", "string", "list", "dict"}[held_.index()];
}

int Value::depth() const {
    return list() != nullptr ? list()->depth : dict() != nullptr ? dict()->depth : object() ? object()->depth : 0;
}

std::vector<Value> Value::items() const {
    std::vector<Value> items;
    if (const List* all = list()) {
        if (all->kind != List::Kind::generator || !std::exchange(all->is_spent, true)) items = all->items;
    } else if (dict() != nullptr) {
        for (const auto& entry : dict()->entries) items.push_back(entry.first);
    } else if (text() != nullptr) {
        const std::vector<size_t> starts = character_starts(text()->bytes());
        Budget::spend(4 * starts.size());
        for (size_t i = 1; i < starts.size(); i++) items.emplace_back(text()->slice(starts[i - 1], starts[i]));
    } else if (is_defined()) {
        refuse("looped over");
    }
    Budget::spend(items.size());
    return items;
}

const Value* Dict::find(const Value& key) const {
    if (key.text() != nullptr) return find(key.text()->bytes());
    const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return equal(entry.first, key); });
    return found == entries.end() ? nullptr : &found->second;
}

const Value* Dict::find(std::string_view key) const {
    Budget::spend(entries.size() * (key.size() + 16) / 64);
    for (const auto& [name, value] : entries) {
        if (name.text() != nullptr && name.text()->bytes() == key) return &value;
    }
    return nullptr;
}

void Dict::set(Value key, Value value) {
    if (const Value* known = find(key)) {
        *const_cast<Value*>(known) = std::move(value);
    } else {
        entries.emplace_back(std::move(key), std::move(value));
    }
}

void Arguments::unpack(const Value& values, bool by_name) {
    if (by_name && values.dict() == nullptr) values.refuse("unpacked by **");
    unpacked_.push_back(values);
    for (const Value& item : values.items()) {
        if (by_name) {
            named.emplace_back(item.as_text().bytes(), *values.dict()->find(item));
        } else {
            positional.push_back(item);
        }
    }
}

const Value* Arguments::find(size_t position, std::string_view name) {
    const auto by_name = std::ranges::find(named, name, &std::pair<std::string_view, Value>::first);
    const Value* found = position < positional.size() ? &positional[position]
                         : by_name != named.end()     ? &by_name->second
                                                      : nullptr;
    taken_ += found != nullptr ? 1 : 0;
    return found;
}

Value Arguments::get(size_t position, std::string_view name, Value fallback) {
    if (const Value* found = find(position, name)) return *found;
    return fallback;
}

const Value& Arguments::require(size_t position, std::string_view name) {
    if (const Value* found = find(position, name)) return *found;
    throw InputError("the argument {} is missing", name);
}

std::optional<std::string_view> Arguments::text_or_none(size_t position, std::string_view name) {
    const Value* found = find(position, name);
    if (found == nullptr || found->get<None>() != nullptr) return std::nullopt;
    return found->as_text().bytes();
}

Arguments Arguments::take_rest(size_t position) {
    Arguments rest;
    rest.positional.assign(positional.begin() + std::min(position, positional.size()), positional.end());
    rest.named = named;
    taken_ += rest.positional.size() + rest.named.size();
    return rest;
}

void Arguments::check_all_taken(std::string_view callee) const {
    if (taken_ < positional.size() + named.size()) unsupported(fmt::format("one of the arguments to {}", callee));
}

}  // namespace titanite::jinja
