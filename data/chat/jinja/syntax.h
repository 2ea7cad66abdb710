// A template's syntax tree. One type serves tags and expressions; the list below gives each kind's parts.
#pragma once

#include "data/chat/jinja/lexer.h"
#include "data/chat/jinja/value.h"

namespace titanite::jinja {

struct Node {
    enum class Kind {
        // Expressions
        constant,     //
        variable,     // `name`
        list,         // the items
        tuple,        // the items
        dict,         // key, value, key, value...
        attribute,    // owner.name
        item,         // owner[key]
        slice,        // owner[start:stop:step]
        call,         // function(arguments...)
        keyword,      // name=value, as an argument or a macro's parameter
        unpacking,    // *value or **value, as an argument
        filter,       // value | name(arguments...)
        test,         // value is name(arguments...)
        negation,     // not value
        both,         // a and b
        either,       // a or b
        arithmetic,   // a `name` b
        comparison,   // a, and then a keyword for each operator with its operand: a < b <= c
        conditional,  // a if condition else b
        capture,      // a body, as the text that it writes
        macro,        // a body, and the parameters

        // Tags
        body,        // text and tags, in order
        output,      // {{ value }}, or text
        branch,      // condition, body, condition, body...; and last the body of `else`
        loop,        // for target in items if condition; the body; the body of `else`
        assignment,  // target = value
        with,        // target, value, target, value...; and last the body
        generation,  // the body
        break_loop,
        continue_loop,
    };

    Kind kind = Kind::constant;
    int line = 0;
    std::string name;
    Value value;  // a constant's
    std::vector<Node> parts;
    int depth = 0;
};

// An error gives no place, and leaves its line in `line`.
Node parse(std::vector<Token> tokens, int& line);

}  // namespace titanite::jinja
