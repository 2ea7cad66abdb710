// Recursive descent, with a function for each of Jinja's levels of precedence.
#include <algorithm>
#include <charconv>

#include "data/chat/jinja/syntax.h"

namespace titanite::jinja {
namespace {

using Kind = Node::Kind;
using Words = std::initializer_list<std::string_view>;

class Parser {
public:
    Parser(std::vector<Token> tokens, int& line) : tokens_(std::move(tokens)), line_(line) { line_ = 1; }

    // Up to one of the tags `ends`, whose name is then the next token; or, with none, to the end.
    Node body(Words ends) {
        const Nesting nesting(depth_, deepest_nesting);
        Node result = make(Kind::body);
        while (peek().kind != Token::Kind::end) {
            if (peek().kind == Token::Kind::text) {
                add(result, make(Kind::output, constant(Text(next().text))));
            } else if (accept("{{")) {
                add(result, make(Kind::output, expressions()));
                expect("}}");
            } else {
                expect("{%");
                if (at_any(ends)) return result;
                add(result, tag());
                expect("%}");
            }
        }
        if (ends.size() > 0) throw InputError("{} is missing", ends.end()[-1]);
        return result;
    }

private:
    // --- Tokens

    const Token& peek(size_t ahead = 0) const { return tokens_[std::min(at_ + ahead, tokens_.size() - 1)]; }
    const Token& next() {
        const Token& token = peek();
        line_ = token.line;
        at_++;
        return token;
    }
    bool at(std::string_view word, size_t ahead = 0) const {
        const Token& token = peek(ahead);
        return (token.kind == Token::Kind::name || token.kind == Token::Kind::symbol) && token.text == word;
    }
    bool at_any(Words words) const {
        return std::ranges::any_of(words, [&](std::string_view word) { return at(word); });
    }
    bool accept(std::string_view word) {
        if (!at(word)) return false;
        next();
        return true;
    }
    [[noreturn]] void fail(std::string_view expected) {
        throw InputError("expected {}, but found '{:.40}'", expected, next().text);
    }
    void expect(std::string_view word) {
        if (!accept(word)) fail(word);
    }
    std::string name() {
        if (peek().kind != Token::Kind::name) fail("a name");
        return next().text;
    }

    // --- Nodes

    static void add(Node& node, Node part) {
        if (part.depth >= deepest_nesting)
            throw InputError("it is nested over {} deep, which is the limit", part.depth);
        node.depth = std::max(node.depth, part.depth + 1);
        node.parts.push_back(std::move(part));
    }
    template <class... Parts>
    Node named(Kind kind, std::string name, Parts... parts) const {
        Node node{kind, line_, std::move(name)};
        (add(node, std::move(parts)), ...);
        return node;
    }
    template <class... Parts>
    Node make(Kind kind, Parts... parts) const {
        return named(kind, "", std::move(parts)...);
    }
    Node constant(Value value) const { return {.line = line_, .value = std::move(value)}; }

    // Calls `read` for each of the items before `closing`, which have commas between and perhaps after them.
    template <class Read>
    void read_items(std::string_view closing, const Read& read) {
        while (!at(closing)) {
            read();
            if (!accept(",")) break;
        }
        expect(closing);
    }

    // --- Tags, each from its name up to its last %}

    Node tag() {
        const std::string word = name();
        if (word == "if") return branch();
        if (word == "for") return loop();
        if (word == "set") return assignment();
        if (word == "with") return with();
        if (word == "call") return call_block();
        if (word == "print") return make(Kind::output, expressions());
        if (word == "filter") return make(Kind::output, filtered_block("endfilter", true));
        if (word == "generation") return make(Kind::generation, function_body("endgeneration"));
        if (word == "macro") {
            Node target = named(Kind::variable, name());
            return make(Kind::assignment, std::move(target), macro("endmacro"));
        }
        if (word == "break" || word == "continue") {
            if (!in_loop_) throw InputError("{} stands outside a loop", word);
            return make(word == "break" ? Kind::break_loop : Kind::continue_loop);
        }
        if (word.starts_with("end") || word.starts_with("el")) throw InputError("{:.40} is not expected here", word);
        unsupported(fmt::format("the tag {:.40}", word));
    }

    Node block(Words ends) {
        accept(":");
        expect("%}");
        return body(ends);
    }
    Node whole_block(std::string_view end) {
        Node result = block({end});
        next();
        return result;
    }
    Node function_body(std::string_view end) {
        const bool was_in_loop = std::exchange(in_loop_, false);
        Node result = whole_block(end);
        in_loop_ = was_in_loop;
        return result;
    }
    Node last_block(std::string_view end) { return next().text == "else" ? whole_block(end) : make(Kind::body); }

    Node branch() {
        Node result = make(Kind::branch);
        do {
            add(result, expressions(false));
            add(result, block({"elif", "else", "endif"}));
        } while (accept("elif"));
        add(result, last_block("endif"));
        return result;
    }

    Node loop() {
        Node result = make(Kind::loop, targets());
        expect("in");
        add(result, expressions(false));
        add(result, accept("if") ? expression() : constant(true));
        if (at("recursive")) unsupported("a recursive loop");
        const bool was_in_loop = std::exchange(in_loop_, true);
        add(result, block({"else", "endfor"}));
        in_loop_ = was_in_loop;
        add(result, last_block("endfor"));
        return result;
    }

    Node assignment() {
        Node target = targets();
        return make(Kind::assignment, std::move(target), accept("=") ? expressions() : filtered_block("endset", false));
    }

    Node with() {
        Node result = make(Kind::with);
        while (!at("%}")) {
            if (!result.parts.empty()) expect(",");
            add(result, target());
            expect("=");
            add(result, expression());
        }
        add(result, whole_block("endwith"));
        return result;
    }

    // The filters come before the body that they apply to.
    Node filtered_block(std::string_view end, bool starts_with_filter) {
        std::vector<Node> chain;
        while (std::exchange(starts_with_filter, false) || accept("|")) chain.push_back(filter(constant({})));
        Node result = make(Kind::capture, function_body(end));
        for (Node& step : chain) {
            add(step, std::move(result));
            std::swap(step.parts.front(), step.parts.back());
            step.parts.pop_back();
            result = std::move(step);
        }
        return result;
    }

    std::vector<Node> parameters() {
        std::vector<Node> list;
        expect("(");
        read_items(")", [&] {
            std::string parameter = name();
            list.push_back(named(Kind::keyword, std::move(parameter), accept("=") ? expression() : constant({})));
        });
        return list;
    }
    Node macro_with(std::vector<Node> list, std::string_view end) {
        Node result = make(Kind::macro, function_body(end));
        for (Node& parameter : list) add(result, std::move(parameter));
        return result;
    }
    Node macro(std::string_view end) { return macro_with(parameters(), end); }

    // The body is a macro, which the one that is called gets as `caller`.
    Node call_block() {
        std::vector<Node> list = at("(") ? parameters() : std::vector<Node>();
        Node call = expression();
        if (call.kind != Kind::call) fail("a call");
        add(call, named(Kind::keyword, "caller", macro_with(std::move(list), "endcall")));
        return make(Kind::output, std::move(call));
    }

    // What can be assigned to: a name, a namespace's attribute, or several of those.
    Node target() {
        const Nesting nesting(depth_, deepest_nesting);
        if (accept("(")) {
            Node inner = targets();
            expect(")");
            return inner;
        }
        Node variable = named(Kind::variable, name());
        if (!accept(".")) return variable;
        return named(Kind::attribute, name(), std::move(variable));
    }
    Node targets() {
        Node first = target();
        if (!at(",")) return first;
        Node all = make(Kind::tuple, std::move(first));
        while (accept(",") && !at_any({"in", "=", ")"})) add(all, target());
        return all;
    }

    // --- Expressions, from the loosest binding to the tightest

    // One, or a tuple without brackets. In the head of an `if` or a `for`, an `if` does not continue it.
    Node expressions(bool conditional = true) {
        Node first = conditional ? expression() : either();
        if (!at(",")) return first;
        Node all = make(Kind::tuple, std::move(first));
        while (accept(",") && !at_any({"}}", "%}", ")"})) add(all, conditional ? expression() : either());
        return all;
    }

    Node expression() {
        const Nesting nesting(depth_, deepest_nesting);
        Node result = either();
        while (accept("if")) {
            result = make(Kind::conditional, std::move(result), either());
            add(result, accept("else") ? expression() : constant({}));
        }
        return result;
    }

    Node chain(Kind kind, Words symbols, Node (Parser::*operand)()) {
        Node result = (this->*operand)();
        while (at_any(symbols)) {
            result = named(kind, next().text, std::move(result));
            add(result, (this->*operand)());
        }
        return result;
    }
    Node either() { return chain(Kind::either, {"or"}, &Parser::both); }
    Node both() { return chain(Kind::both, {"and"}, &Parser::negation); }

    Node negation() {
        if (!accept("not")) return comparison();
        const Nesting nesting(depth_, deepest_nesting);
        return make(Kind::negation, negation());
    }

    Node comparison() {
        Node result = make(Kind::comparison, sum());
        while (at_any({"==", "!=", "<", "<=", ">", ">=", "in"}) || (at("not") && at("in", 1))) {
            std::string symbol = accept("not") ? "not " : "";
            symbol += next().text;
            add(result, named(Kind::keyword, std::move(symbol), sum()));
        }
        return result.parts.size() == 1 ? std::move(result.parts[0]) : std::move(result);
    }

    Node sum() { return chain(Kind::arithmetic, {"+", "-"}, &Parser::concatenation); }
    Node concatenation() { return chain(Kind::arithmetic, {"~"}, &Parser::product); }
    Node product() { return chain(Kind::arithmetic, {"*", "/", "//", "%"}, &Parser::power); }
    Node power() { return chain(Kind::arithmetic, {"**"}, &Parser::filtered); }

    Node filtered() {
        Node result = with_sign();
        while (at_any({"|", "is"})) result = next().text == "|" ? filter(std::move(result)) : test(std::move(result));
        return result;
    }

    Node filter(Node value) {
        Node result = named(Kind::filter, name(), std::move(value));
        if (accept("(")) add_arguments(result);
        return result;
    }

    // One argument may go without brackets, as in `x is divisibleby 3`.
    Node test(Node value) {
        const bool negated = accept("not");
        Node result = named(Kind::test, name(), std::move(value));
        if (accept("(")) {
            add_arguments(result);
        } else if (peek().kind == Token::Kind::symbol ? at_any({"[", "{"}) : !at_any({"else", "or", "and"})) {
            add(result, with_postfix(primary()));
        }
        return negated ? make(Kind::negation, std::move(result)) : std::move(result);
    }

    Node with_sign() {
        if (!at_any({"-", "+"})) return with_postfix(primary());
        const Nesting nesting(depth_, deepest_nesting);
        const int64_t sign = next().text == "-" ? -1 : 1;
        Node number = named(Kind::arithmetic, "-", with_sign(), constant(int64_t{0}));  // refuses any other type
        return named(Kind::arithmetic, "*", std::move(number), constant(sign));
    }

    Node with_postfix(Node result) {
        while (at_any({".", "[", "("})) {
            const char opening = next().text[0];
            if (opening == '(') {
                result = make(Kind::call, std::move(result));
                add_arguments(result);
            } else if (opening == '[') {
                result = subscript(std::move(result));
            } else if (peek().kind == Token::Kind::number) {
                result = make(Kind::item, std::move(result), number());
            } else {
                result = named(Kind::attribute, name(), std::move(result));
            }
        }
        return result;
    }

    Node subscript(Node owner) {
        Node result = make(Kind::item, std::move(owner), at(":") ? constant(None{}) : expression());
        if (at(":")) {
            result.kind = Kind::slice;
            for (int i = 0; i < 2; i++)
                add(result, accept(":") && !at_any({":", "]"}) ? expression() : constant(None{}));
        }
        expect("]");
        return result;
    }

    void add_arguments(Node& call) {
        read_items(")", [&] {
            if (at_any({"*", "**"})) {
                std::string stars = next().text;
                return add(call, named(Kind::unpacking, std::move(stars), expression()));
            }
            if (!at("=", 1)) return add(call, expression());
            std::string keyword = name();
            next();
            add(call, named(Kind::keyword, std::move(keyword), expression()));
        });
    }

    Node number() {
        const std::string_view digits = next().text;
        int64_t whole = 0;
        double real = 0;
        const bool is_whole = digits.find_first_of(".eE") == digits.npos;
        const auto read = is_whole ? std::from_chars(digits.begin(), digits.end(), whole)
                                   : std::from_chars(digits.begin(), digits.end(), real);
        if (read.ec != std::errc() || read.ptr != digits.end()) unsupported(fmt::format("the number {:.40}", digits));
        return constant(is_whole ? Value(whole) : Value(real));
    }

    Node primary() {
        if (peek().kind == Token::Kind::number) return number();
        if (peek().kind == Token::Kind::string) {
            Text text;
            while (peek().kind == Token::Kind::string) text.append(next().text);
            return constant(std::move(text));
        }
        if (accept("true") || accept("True")) return constant(true);
        if (accept("false") || accept("False")) return constant(false);
        if (accept("none") || accept("None")) return constant(None{});
        if (peek().kind == Token::Kind::name) return named(Kind::variable, name());
        if (accept("(")) {
            Node inner = at(")") ? make(Kind::tuple) : expressions();
            expect(")");
            return inner;
        }
        if (!at_any({"[", "{"})) fail("a value");
        Node result = make(next().text == "[" ? Kind::list : Kind::dict);
        read_items(result.kind == Kind::list ? "]" : "}", [&] {
            add(result, expression());
            if (result.kind == Kind::list) return;
            expect(":");
            add(result, expression());
        });
        return result;
    }

    std::vector<Token> tokens_;
    size_t at_ = 0;
    int& line_;
    int depth_ = 0;
    bool in_loop_ = false;
};

}  // namespace

Node parse(std::vector<Token> tokens, int& line) { return Parser(std::move(tokens), line).body({}); }

}  // namespace titanite::jinja
