// The two ways in which the program fails, and the check that guards its own invariants.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace titanite {

// The user can mend this: a wrong flag, file or layout. Exit status 2.
// The message gives the place, the cause and the way out.
class InputError : public std::runtime_error {
public:
    template <class... Args>
    explicit InputError(fmt::format_string<Args...> text, Args&&... args)
        : std::runtime_error(fmt::format(text, std::forward<Args>(args)...)) {}
};

// Something went wrong while running. Exit status 1.
class RunError : public std::runtime_error {
public:
    template <class... Args>
    explicit RunError(fmt::format_string<Args...> text, Args&&... args)
        : std::runtime_error(fmt::format(text, std::forward<Args>(args)...)) {}
};

[[noreturn]] inline void invariant_broken(const char* condition, const char* file, int line) {
    throw RunError("{}:{}: expected {}. This is a fault in titanite; please report it", file, line, condition);
}

}  // namespace titanite

// An assertion that stays in release builds.
#define EXPECT(...) ((__VA_ARGS__) ? void() : ::titanite::invariant_broken(#__VA_ARGS__, __FILE__, __LINE__))
