#include "data/chat/jinja/template.h"

#include <algorithm>
#include <span>

#include "data/chat/jinja/builtins.h"
#include "data/chat/jinja/operators.h"
#include "data/chat/jinja/printing.h"
#include "data/chat/jinja/syntax.h"

namespace titanite::jinja {
namespace {

using Kind = Node::Kind;

// Each turn of a loop, each call of a macro and each block but `if` has its own, so a `set` inside does not outlast it.
struct Scope {
    Scope* outer = nullptr;
    std::vector<std::pair<std::string_view, Value>> variables;
    std::shared_ptr<Scope*> handle;  // by which a macro can tell that the scope where it was made still exists

    Value* find(std::string_view name) {
        Budget::spend(variables.size() / 16);
        const auto found = std::ranges::find(variables, name, &std::pair<std::string_view, Value>::first);
        return found == variables.end() ? nullptr : &found->second;
    }
    void set(std::string_view name, Value value) {
        if (Value* known = find(name)) {
            *known = std::move(value);
        } else {
            variables.emplace_back(name, std::move(value));
        }
    }
};

// The items of a running loop. Its condition is tried on each as late as can be, since the body may change what it
// reads.
struct LoopItems {
    std::vector<Value> all;
    std::function<bool(const Value&)> condition;
    std::vector<Value> passed;
    size_t tried = 0;
    int64_t index = 0;

    bool has(int64_t place) {
        while (std::ssize(passed) <= place && tried < all.size()) {
            if (const Value& item = all[tried++]; condition(item)) passed.push_back(item);
        }
        return place >= 0 && place < std::ssize(passed);
    }

    Value attribute(std::string_view name) {
        if (name == "index0" || name == "index") return index + (name == "index" ? 1 : 0);
        if (name == "first") return index == 0;
        if (name == "last") return !has(index + 1);
        if (name == "previtem" || name == "nextitem") {
            const int64_t place = index + (name == "nextitem" ? 1 : -1);
            return has(place) ? passed[place] : Undefined{"the loop's neighbouring item"};
        }
        has(std::ssize(all));
        if (name == "length") return std::ssize(passed);
        if (name == "revindex" || name == "revindex0") return std::ssize(passed) - index - (name == "revindex" ? 0 : 1);
        if (name != "cycle") unsupported(fmt::format("loop.{:.40}", name));
        return function_value([turn = index](Arguments& arguments) {
            const std::vector<Value> choices = arguments.take_rest(0).positional;
            if (choices.empty()) throw InputError("loop.cycle has nothing to choose from");
            return choices[turn % choices.size()];
        });
    }
};

class Interpreter {
public:
    Interpreter(const Dict& variables, std::time_t now, int& line) : variables_(variables), now_(now), line_(line) {}
    Interpreter(const Interpreter&) = delete;
    ~Interpreter() {  // a namespace may hold itself
        for (const auto& object : namespaces_) object->fields.reset();
    }

    Text capture(const Node& body, Scope* outer) {
        Scope scope{outer};
        Text out;
        run(body, scope, out);
        return out;
    }

private:
    // --- Tags

    enum class Flow { onward, next_turn, out_of_loop };

    Flow run(const Node& node, Scope& scope, Text& out) {
        const Nesting nesting(depth_, deepest_recursion);
        Budget::spend(1);
        const std::vector<Node>& parts = node.parts;
        switch (node.kind) {
            case Kind::body:
                for (const Node& part : parts) {
                    if (const Flow flow = run(part, scope, out); flow != Flow::onward) return flow;
                }
                break;
            case Kind::output:
                print(evaluate(parts[0], scope), out);
                break;
            case Kind::assignment:
                assign(parts[0], evaluate(parts[1], scope), scope);
                break;
            case Kind::branch:
                for (size_t i = 0; i + 1 < parts.size(); i += 2) {
                    if (evaluate(parts[i], scope).is_true()) return run(parts[i + 1], scope, out);
                }
                return run(parts.back(), scope, out);
            case Kind::loop:
                return run_loop(node, scope, out);
            case Kind::with:
            case Kind::generation: {
                Scope inner{&scope};
                for (size_t i = 0; i + 1 < parts.size(); i += 2) assign(parts[i], evaluate(parts[i + 1], scope), inner);
                const size_t first = out.size();
                const Flow flow = run(parts.back(), inner, out);
                if (node.kind == Kind::generation) out.mark_generated(first);
                return flow;
            }
            default:
                return node.kind == Kind::break_loop ? Flow::out_of_loop : Flow::next_turn;
        }
        return Flow::onward;
    }

    Flow run_loop(const Node& node, Scope& scope, Text& out) {
        const Node &target = node.parts[0], &condition = node.parts[2];
        const auto items = std::make_shared<LoopItems>(LoopItems{evaluate(node.parts[1], scope).items()});
        items->condition = [&](const Value& item) {
            if (condition.kind == Kind::constant) return condition.value.is_true();
            Scope inner{&scope};
            assign(target, item, inner);
            return evaluate(condition, inner).is_true();
        };
        const auto attribute = [running = std::weak_ptr(items)](std::string_view name) {
            if (running.expired()) unsupported("using `loop` after its loop");
            return running.lock()->attribute(name);
        };
        const Value loop = std::make_shared<Object>(Object{.type = "loop", .attribute = attribute});

        bool finished_a_turn = false;
        for (Flow flow = Flow::onward; flow != Flow::out_of_loop && items->has(items->index); items->index++) {
            const Value item = items->passed[items->index];
            Scope inner{&scope, {{"loop", loop}}};
            assign(target, item, inner);
            const size_t first = out.size();
            flow = run(node.parts[3], inner, out);
            if (item.dict() != nullptr && item.dict()->origin != from_template) out.claim(first, item.dict()->origin);
            finished_a_turn |= flow == Flow::onward;
        }
        Scope inner{&scope};
        return finished_a_turn ? Flow::onward : run(node.parts[4], inner, out);
    }

    void assign(const Node& target, Value value, Scope& scope) {
        if (target.kind == Kind::variable) return scope.set(target.name, std::move(value));
        if (target.kind == Kind::attribute) {
            const Value owner = evaluate(target.parts[0], scope);
            if (owner.object() == nullptr || !owner.object()->fields) owner.refuse("assigned to, as a namespace can");
            return owner.object()->fields->set(Text(target.name), std::move(value));
        }
        std::vector<Value> items = value.items();
        if (items.size() != target.parts.size())
            throw InputError("{} values cannot be unpacked into {} names", items.size(), target.parts.size());
        for (size_t i = 0; i < items.size(); i++) assign(target.parts[i], std::move(items[i]), scope);
    }

    // --- Expressions

    Value evaluate(const Node& node, Scope& scope) {
        const Nesting nesting(depth_, deepest_recursion);
        Budget::spend(1);
        line_ = node.line;
        const auto part = [&](size_t index) { return evaluate(node.parts[index], scope); };
        switch (node.kind) {
            case Kind::constant:
                return node.value;
            case Kind::variable:
                return look_up(node.name, scope);
            case Kind::list:
            case Kind::tuple:
                return List{arguments_of(node.parts, scope).positional,
                            node.kind == Kind::list ? List::Kind::list : List::Kind::tuple};
            case Kind::dict:
                return make_dict(node, scope);
            case Kind::negation:
                return !part(0).is_true();
            case Kind::conditional:
                return part(part(1).is_true() ? 0 : 2);
            case Kind::capture:
                return capture(node.parts[0], &scope);
            case Kind::macro:
                return make_macro(node, scope);
            default:
                return apply(node, part(0), scope);
        }
    }

    // The kinds that do something to the value of their first part.
    Value apply(const Node& node, const Value& first, Scope& scope) {
        const std::span<const Node> rest = std::span(node.parts).subspan(1);
        switch (node.kind) {
            case Kind::both:
            case Kind::either:
                return first.is_true() == (node.kind == Kind::either) ? first : evaluate(rest[0], scope);
            case Kind::attribute: {
                const Value found = attribute_of(first, node.name);
                return found.is_defined() ? found : Undefined{node.name};
            }
            case Kind::item:
                return item_of(first, evaluate(rest[0], scope));
            case Kind::arithmetic:
                return calculate(node.name, first, evaluate(rest[0], scope));
            case Kind::comparison:
                return compare_all(first, rest, scope);
            default:
                return call(node, first, arguments_of(rest, scope));
        }
    }

    Value call(const Node& node, const Value& first, Arguments arguments) {
        line_ = node.line;
        if (node.kind == Kind::filter) return apply_filter(node.name, first, std::move(arguments));
        if (node.kind == Kind::test) return apply_test(node.name, first, std::move(arguments));
        if (node.kind == Kind::slice)
            return slice_of(first, arguments.positional[0], arguments.positional[1], arguments.positional[2]);
        if (first.object() == nullptr || !first.object()->call) first.refuse("called");
        Value result = first.object()->call(arguments);
        line_ = node.line;
        arguments.check_all_taken(node.parts[0].name);
        return result;
    }

    Arguments arguments_of(std::span<const Node> nodes, Scope& scope) {
        Arguments arguments;
        for (const Node& node : nodes) {
            if (node.kind == Kind::keyword) {
                Budget::spend(arguments.named.size());  // each is searched for
                arguments.named.emplace_back(node.name, evaluate(node.parts[0], scope));
            } else if (node.kind == Kind::unpacking) {
                arguments.unpack(evaluate(node.parts[0], scope), node.name == "**");
            } else {
                arguments.positional.push_back(evaluate(node, scope));
            }
        }
        return arguments;
    }

    bool compare_all(Value left, std::span<const Node> operators, Scope& scope) {
        for (const Node& next : operators) {
            Value right = evaluate(next.parts[0], scope);
            if (!compare(next.name, left, right)) return false;
            left = std::move(right);
        }
        return true;
    }

    Value look_up(const std::string& name, Scope& innermost) {
        for (Scope* scope = &innermost; scope != nullptr; scope = scope->outer) {
            if (const Value* found = scope->find(name)) return *found;
        }
        if (const Value* given = variables_.find(std::string_view(name))) return *given;
        if (name != "namespace") return global_function(name, now_);
        return function_value([this](Arguments& arguments) -> Value {
            Budget::spend(8);
            return namespaces_.emplace_back(
                std::make_shared<Object>(Object{.type = "namespace", .fields = dict_of(arguments)}));
        });
    }

    Value make_dict(const Node& node, Scope& scope) {
        const std::vector<Value> values = arguments_of(node.parts, scope).positional;
        Dict dict;
        for (size_t i = 0; i < values.size(); i += 2) dict.set(values[i], values[i + 1]);
        return dict;
    }

    Value make_macro(const Node& node, Scope& home) {
        if (!home.handle) home.handle = std::make_shared<Scope*>(&home);
        return function_value([this, &node, outer = std::weak_ptr(home.handle)](Arguments& arguments) -> Value {
            if (outer.expired()) unsupported("calling a macro outside the block that defines it");
            Scope scope{*outer.lock()};
            if (const Value* caller = arguments.find(std::string::npos, "caller")) scope.set("caller", *caller);
            for (size_t i = 1; i < node.parts.size(); i++) {
                const Node& parameter = node.parts[i];
                const Value* given = arguments.find(i - 1, parameter.name);
                scope.set(parameter.name, given != nullptr ? *given : evaluate(parameter.parts[0], scope));
            }
            return capture(node.parts[0], &scope);
        });
    }

    const Dict& variables_;
    std::time_t now_;
    int& line_;
    int depth_ = 0;
    std::vector<std::shared_ptr<Object>> namespaces_;
};

bool any_node(const Node& node, const std::function<bool(const Node&)>& test) {
    return test(node) || std::ranges::any_of(node.parts, [&](const Node& part) { return any_node(part, test); });
}

}  // namespace

Template::Template(std::string_view source, std::string name) : name_(std::move(name)) {
    int line = 1;
    try {
        root_ = std::make_shared<const Node>(parse(tokenize(source, line), line));
    } catch (const InputError& error) {
        throw SetupError("{}:{}: {}", name_, line, error.what());
    }
}

Text Template::render(const Dict& variables, int64_t steps) const {
    int line = 1;
    try {
        const Budget budget(steps);
        return Interpreter(variables, now_, line).capture(*root_, nullptr);
    } catch (const SetupError& error) {
        throw SetupError("{}:{}: {}", name_, line, error.what());
    } catch (const InputError& error) {
        throw InputError("{}:{}: {}", name_, line, error.what());
    }
}

bool Template::has_generation_marks() const {
    return any_node(*root_, [](const Node& node) { return node.kind == Kind::generation; });
}

bool Template::mentions(std::string_view key) const {
    return any_node(*root_, [&](const Node& node) {
        return ((node.kind == Kind::attribute || node.kind == Kind::variable) && node.name == key) ||
               (node.value.text() != nullptr && node.value.text()->bytes() == key);
    });
}

}  // namespace titanite::jinja
