// The values that a template computes with: Python's, as far as JSON and Jinja can make them. All but a namespace are
// immutable, so copies share their content.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <variant>

#include "data/chat/jinja/limits.h"
#include "data/chat/jinja/text.h"

namespace titanite::jinja {

struct List;
struct Dict;
struct Object;
class Arguments;

// What a missing variable, key or item gives. It is false and prints nothing, but most uses of it are errors.
struct Undefined {
    std::string_view name = "a value";
};
struct None {};
struct BigInteger {  // beyond 64 bits, which can be printed but not computed with
    std::shared_ptr<const Text> digits;
};

class Value {
public:
    Value() = default;
    Value(Undefined undefined) : held_(undefined) {}
    Value(None none) : held_(none) {}
    Value(std::same_as<bool> auto truth) : held_(truth) {}
    Value(int64_t integer) : held_(integer) {}
    Value(double real) : held_(real) {}
    Value(BigInteger integer) : held_(std::move(integer)) {}
    Value(Text text) : held_(std::make_shared<const Text>(std::move(text))) {}
    Value(List list);
    Value(Dict dict);
    Value(std::shared_ptr<Object> object) : held_(std::move(object)) {}

    template <class T>  // Undefined, None, bool, int64_t, double or BigInteger
    const T* get() const {
        return std::get_if<T>(&held_);
    }
    bool is_defined() const { return get<Undefined>() == nullptr; }

    // Null for any other type.
    const Text* text() const { return shared<const Text>(); }
    const List* list() const { return shared<const List>(); }
    const Dict* dict() const { return shared<const Dict>(); }
    Object* object() const { return shared<Object>(); }

    // As in Python, a bool is an integer, and an integer is a number.
    std::optional<int64_t> integer() const;
    std::optional<double> number() const;

    // Any other type is an error.
    const Text& as_text() const;
    int64_t as_integer() const;
    [[noreturn]] void refuse(std::string_view use) const;  // "this must be a string"

    bool is_true() const;
    const char* type_name() const;
    int depth() const;

    // What a loop over it sees: a list's items, a dict's keys, or a string's characters.
    std::vector<Value> items() const;

private:
    template <class T>
    T* shared() const {
        const auto* pointer = std::get_if<std::shared_ptr<T>>(&held_);
        return pointer != nullptr ? pointer->get() : nullptr;
    }

    std::variant<Undefined, None, bool, int64_t, double, BigInteger, std::shared_ptr<const Text>,
                 std::shared_ptr<const List>, std::shared_ptr<const Dict>, std::shared_ptr<Object>>
        held_;
};

struct List {
    // A view is a dict's items(), keys() or values(). Filters such as `select` give generators, which are always true,
    // have no length, and can be looped over once.
    enum class Kind { list, tuple, range, view, generator };

    std::vector<Value> items;
    Kind kind = Kind::list;
    int depth = 0;
    mutable bool is_spent = false;
};

struct Dict {
    std::vector<std::pair<Value, Value>> entries;
    Origin origin = from_template;  // given to what the template writes while a loop is at this dict
    int depth = 0;

    const Value* find(const Value& key) const;
    const Value* find(std::string_view key) const;
    void set(Value key, Value value);
};

// A function, a macro, a namespace, or a loop's `loop`.
struct Object {
    const char* type = "function";
    std::function<Value(Arguments&)> call;
    std::function<Value(std::string_view)> attribute;
    std::optional<Dict> fields;  // a namespace's
    int depth = 0;
};

Value function_value(std::function<Value(Arguments&)> call, int depth = 0);

// Of one call. It counts those that are taken, so that none is ever ignored.
class Arguments {
public:
    std::vector<Value> positional;
    std::vector<std::pair<std::string_view, Value>> named;

    void unpack(const Value& values, bool by_name);  // *values or **values

    // The one at this position, or with this name.
    const Value* find(size_t position, std::string_view name);
    Value get(size_t position, std::string_view name, Value fallback);
    const Value& require(size_t position, std::string_view name);
    std::optional<std::string_view> text_or_none(size_t position, std::string_view name);

    Arguments take_rest(size_t position);
    void check_all_taken(std::string_view callee) const;

private:
    size_t taken_ = 0;
    std::vector<Value> unpacked_;  // which own their names
};

}  // namespace titanite::jinja
