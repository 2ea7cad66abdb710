#include "data/chat/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "data/chat/jinja/builtins.h"
#include "data/chat/jinja/printing.h"
#include "data/chat/jinja/strings.h"

namespace titanite::jinja {
namespace {

bool is_indexable(const List* list) { return list != nullptr && list->kind <= List::Kind::range; }
bool are_alike(const List* a, const List* b) { return is_indexable(a) && is_indexable(b) && a->kind == b->kind; }

bool contains(const Value& whole, const Value& part) {
    if (whole.text() != nullptr) return find_text(whole.text()->bytes(), part.as_text().bytes()) != std::string::npos;
    if (whole.dict() != nullptr) return whole.dict()->find(part) != nullptr;
    return std::ranges::any_of(whole.items(), [&](const Value& item) { return equal(item, part); });
}

Text joined(const Text& a, const Text& b) {
    Text both = a.slice(0, a.size());
    both.append(b);
    return both;
}

Value add(const Value& a, const Value& b) {
    if (a.text() != nullptr && b.text() != nullptr) {
        if (!a.text()->is_markup && !b.text()->is_markup) return joined(*a.text(), *b.text());
        return joined(escape_html(*a.text()), escape_html(*b.text()));
    }
    if (!are_alike(a.list(), b.list()) || a.list()->kind == List::Kind::range)
        (b.is_defined() ? a : b).refuse(fmt::format("added to one of type {}", b.type_name()));
    List both{a.items(), a.list()->kind};
    both.items.insert(both.items.end(), b.list()->items.begin(), b.list()->items.end());
    return both;
}

Value repeat(const Value& value, int64_t times) {
    if (value.text() != nullptr) {
        Text result;
        for (int64_t i = 0; i < times; i++) result.append(*value.text());
        result.is_markup = value.text()->is_markup;
        return result;
    }
    if (!is_indexable(value.list())) value.refuse("multiplied");
    List result{.kind = value.list()->kind};
    for (int64_t i = 0; i < times; i++) {
        Budget::spend(1);
        for (const Value& item : value.items()) result.items.push_back(item);
    }
    return result;
}

// Division rounds down, so a remainder has the divisor's sign.
Value calculate_integers(std::string_view symbol, __int128 a, __int128 b) {
    const auto fitted = [](__int128 result) {
        if (result != static_cast<int64_t>(result)) unsupported("computing with an integer of over 64 bits");
        return static_cast<int64_t>(result);
    };
    if (symbol == "+") return fitted(a + b);
    if (symbol == "-") return fitted(a - b);
    if (symbol == "*") return fitted(a * b);
    if (symbol == "**") {
        int64_t power = 1;
        for (; b > 0; b--) {
            Budget::spend(1);
            power = fitted(power * a);
        }
        return power;
    }
    const __int128 remainder = (a % b + b) % b;
    return fitted(symbol == "%" ? remainder : (a - remainder) / b);
}

Value calculate_reals(std::string_view symbol, double a, double b) {
    if (symbol == "+") return a + b;
    if (symbol == "-") return a - b;
    if (symbol == "*") return a * b;
    if (symbol == "/") return a / b;
    if (symbol == "**") return std::pow(a, b);
    double remainder = std::fmod(a, b);
    if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
    return symbol == "%" ? remainder : std::round((a - remainder) / b);
}

}  // namespace

bool equal(const Value& a, const Value& b) {
    Budget::spend(1);
    if (a.text() != nullptr && b.text() != nullptr) {
        Budget::spend(std::min(a.text()->size(), b.text()->size()) / 64);
        return a.text()->bytes() == b.text()->bytes();
    }
    if (are_alike(a.list(), b.list())) return std::ranges::equal(a.list()->items, b.list()->items, equal);
    if (a.dict() != nullptr && b.dict() != nullptr) {
        return a.dict()->entries.size() == b.dict()->entries.size() &&
               std::ranges::all_of(a.dict()->entries, [&](const auto& entry) {
                   const Value* other = b.dict()->find(entry.first);
                   return other != nullptr && equal(entry.second, *other);
               });
    }
    if (const auto* x = a.get<BigInteger>(), *y = b.get<BigInteger>(); x != nullptr || y != nullptr)
        return x != nullptr && y != nullptr && x->digits->bytes() == y->digits->bytes();
    if (a.integer() && b.integer()) return a.integer() == b.integer();
    if (a.number() && b.number()) return a.number() == b.number();
    if (a.list() != nullptr && b.list() != nullptr && a.list()->kind == List::Kind::view)
        unsupported("comparing a dict's views");
    return (a.get<None>() != nullptr && b.get<None>() != nullptr) || (!a.is_defined() && !b.is_defined()) ||
           (a.object() != nullptr && a.object() == b.object());
}

bool less(const Value& a, const Value& b) {
    Budget::spend(1);
    if (a.text() != nullptr && b.text() != nullptr) return !equal(a, b) && a.text()->bytes() < b.text()->bytes();
    if (a.integer() && b.integer()) return a.integer() < b.integer();
    if (a.number() && b.number()) return a.number() < b.number();
    if (!are_alike(a.list(), b.list()))
        (b.is_defined() ? a : b).refuse(fmt::format("compared with one of type {}", b.type_name()));
    const auto [x, y] = std::ranges::mismatch(a.list()->items, b.list()->items, equal);
    return y != b.list()->items.end() && (x == a.list()->items.end() || less(*x, *y));
}

bool compare(std::string_view symbol, const Value& a, const Value& b) {
    if (symbol == "==" || symbol == "!=") return equal(a, b) == (symbol == "==");
    if (symbol.ends_with("in")) return contains(b, a) == (symbol == "in");
    return (symbol[0] == '<' ? less(a, b) : less(b, a)) || (symbol.ends_with('=') && equal(a, b));
}

Value calculate(std::string_view symbol, const Value& a, const Value& b) {
    if (symbol == "~") {
        Text both;
        print(a, both);
        print(b, both);
        return both;
    }
    if (symbol == "%" && a.text() != nullptr) return format_percent(*a.text(), b);
    if (a.number() && b.number()) {
        if ((symbol[0] == '/' || symbol == "%") && b.number() == 0) throw InputError("it divides by zero");
        const bool whole = a.integer() && b.integer() && symbol != "/" && (symbol != "**" || b.integer() >= 0);
        return whole ? calculate_integers(symbol, *a.integer(), *b.integer())
                     : calculate_reals(symbol, *a.number(), *b.number());
    }
    if (symbol == "+") return add(a, b);
    if (symbol == "*") return a.integer() ? repeat(b, *a.integer()) : repeat(a, b.as_integer());
    (a.number() ? b : a).refuse(fmt::format("an operand of {}", symbol));
}

Value attribute_of(const Value& owner, std::string_view name) {
    if (!owner.is_defined()) owner.refuse("");
    if (std::optional<Value> method = method_of(owner, name)) return *method;
    const Object* object = owner.object();
    if (object != nullptr && object->attribute) return object->attribute(name);
    const Dict* dict = object != nullptr && object->fields ? &*object->fields : owner.dict();
    const Value* found = dict != nullptr ? dict->find(name) : nullptr;
    return found != nullptr ? *found : Undefined{"an attribute"};
}

Value item_of(const Value& owner, const Value& key) {
    if (!owner.is_defined()) owner.refuse("");
    if (const Value* found = owner.dict() != nullptr ? owner.dict()->find(key) : nullptr) return *found;
    if (key.text() != nullptr) return attribute_of(owner, key.text()->bytes());
    if (key.integer() && (owner.text() != nullptr || is_indexable(owner.list()))) {
        const int64_t length = length_of(owner);
        const int64_t index = *key.integer() < 0 ? *key.integer() + length : *key.integer();
        if (index >= 0 && index < length)
            return owner.text() != nullptr ? slice_of(owner, index, index + 1, None{}) : owner.list()->items[index];
    }
    return Undefined{"an item"};
}

Value slice_of(const Value& owner, const Value& start, const Value& stop, const Value& step) {
    if (owner.text() == nullptr && !is_indexable(owner.list())) owner.refuse("sliced");
    const int64_t length = length_of(owner);
    const int64_t stride = step.get<None>() ? 1 : std::clamp(step.as_integer(), -length - 1, length + 1);
    if (stride == 0) throw InputError("a slice's step is 0");
    const int64_t lowest = stride > 0 ? 0 : -1;
    const auto place = [&](const Value& given, bool at_end) {
        if (given.get<None>() != nullptr) return lowest + (at_end ? length : 0);
        const int64_t index = given.as_integer();
        return std::clamp(index < 0 ? index + length : index, lowest, lowest + length);
    };
    const int64_t first = place(start, stride < 0), end = place(stop, stride > 0);
    if (owner.text() == nullptr) {
        List part{.kind = owner.list()->kind};
        for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride)
            part.items.push_back(owner.list()->items[i]);
        return part;
    }
    const std::vector<size_t> starts = character_starts(owner.text()->bytes());
    if (stride == 1) return owner.text()->slice(starts[first], starts[std::max(first, end)]);
    Text part = owner.text()->slice(0, 0);
    for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride)
        part.append(*owner.text(), starts[i], starts[i + 1]);
    return part;
}

int64_t length_of(const Value& value) {
    if (value.text() != nullptr) {
        Budget::spend_bytes(value.text()->size());
        return std::ranges::count_if(value.text()->bytes(), [](char byte) { return (byte & 0xc0) != 0x80; });
    }
    if (value.dict() != nullptr) return std::ssize(value.dict()->entries);
    if (value.list() != nullptr && value.list()->kind != List::Kind::generator) return std::ssize(value.list()->items);
    if (value.is_defined()) value.refuse("measured");
    return 0;
}

}  // namespace titanite::jinja
