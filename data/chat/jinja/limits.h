// A template is a program that a stranger wrote, so its time, memory and stack are bounded.
#pragma once

#include <cstdint>
#include <utility>

#include "data/setup_error.h"

namespace titanite::jinja {

constexpr size_t longest_template = 1 << 20;
constexpr int deepest_nesting = 250;    // of a template's syntax, and of lists and dicts
constexpr int deepest_recursion = 800;  // of tags, expressions and macros that are running

// The steps that this thread may take while the object lives. A step is a node of the syntax tree, an item of a list,
// or 8 bytes of text, so this bounds the output too.
class Budget {
public:
    explicit Budget(int64_t steps) : steps_(steps), left_(steps), outer_(std::exchange(current_, this)) {}
    Budget(const Budget&) = delete;
    ~Budget() { current_ = outer_; }

    static void spend(size_t steps) {
        if (current_ == nullptr) return;
        if (std::cmp_greater(steps, current_->left_))
            throw InputError("it takes over {} steps, which is the limit for a chat of this size", current_->steps_);
        current_->left_ -= static_cast<int64_t>(steps);
    }
    static void spend_bytes(size_t bytes) { spend(bytes / 8 + 1); }

private:
    static inline thread_local Budget* current_ = nullptr;

    int64_t steps_;
    int64_t left_;
    Budget* outer_;
};

// Counts one level of recursion while it lives.
class Nesting {
public:
    Nesting(int& depth, int limit) : depth_(depth) {
        if (depth_ == limit) throw InputError("it is nested over {} deep, which is the limit", limit);
        depth_++;
    }
    Nesting(const Nesting&) = delete;
    ~Nesting() { depth_--; }

private:
    int& depth_;
};

// For what Jinja can do and this interpreter cannot.
[[noreturn]] inline void unsupported(std::string_view what) {
    throw SetupError("{} is not supported in titanite's Jinja", what);
}

}  // namespace titanite::jinja
