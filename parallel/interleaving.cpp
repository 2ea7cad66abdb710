#include "parallel/interleaving.h"

namespace titanite {
namespace {

constexpr size_t stack_bytes = 16 << 20;  // cuDNN compiles on it. Pages that are not touched cost nothing

thread_local std::function<void()> second_half;  // makecontext() cannot pass a pointer

}  // namespace

void Interleaving::run(int halves, bool head_start, const std::function<void(int)>& walk) {
    if (halves == 1) return walk(0);
    walk_ = &walk;
    head_start_ = head_start;
    halves_.fill({.is_done = false});
    if (!stack_) stack_ = std::make_unique_for_overwrite<std::byte[]>(stack_bytes);
    ucontext_t& second = halves_[1].context;
    getcontext(&second);
    second.uc_stack = {.ss_sp = stack_.get(), .ss_size = stack_bytes};
    second.uc_link = &halves_[0].context;
    second_half = [this] { walk_as(1); };
    makecontext(
        &second, [] { std::exchange(second_half, nullptr)(); }, 0);

    walk_as(0);
    if (!halves_[1].is_done) switch_halves();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

// An exception cannot cross from one stack to the other, so it is kept, and unwinds each in turn.
void Interleaving::walk_as(int half) noexcept {
    try {
        if (!error_) (*walk_)(half);
    } catch (...) {
        error_ = std::current_exception();
    }
    halves_[half].is_done = true;
    current_ = 0;
}

void Interleaving::switch_halves() {
    const Label label = device_.label;
    const int from = std::exchange(current_, 1 - current_);
    swapcontext(&halves_[from].context, &halves_[current_].context);
    device_.label = label;
}

void Interleaving::yield() {
    halves_[current_].has_yielded = true;
    if (halves_[1 - current_].is_done || std::exchange(head_start_, false)) return;
    switch_halves();
    if (error_) std::rethrow_exception(error_);
}

void Interleaving::keep_in_step() {
    if (!halves_[current_].has_yielded) yield();
    halves_[current_].has_yielded = false;
}

}  // namespace titanite
