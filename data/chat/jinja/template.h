// An interpreter of Jinja, as transformers sets it up for chat templates. The lexer and the parser make a syntax tree
// once, and each chat walks it. What it cannot do exactly as Jinja does is an error.
#pragma once

#include <ctime>

#include "data/chat/jinja/value.h"

namespace titanite::jinja {

struct Node;

// Threads can share one. Errors start with NAME:LINE. Those that no other data would avoid are SetupErrors.
class Template {
public:
    Template(std::string_view source, std::string name);

    // `steps` is its Budget.
    Text render(const Dict& variables, int64_t steps) const;

    bool has_generation_marks() const;
    bool mentions(std::string_view key) const;  // as a variable, as x.key or as 'key'

private:
    std::string name_;
    std::shared_ptr<const Node> root_;
    std::time_t now_ = std::time(nullptr);  // so that a run does not change its samples at midnight
};

}  // namespace titanite::jinja
