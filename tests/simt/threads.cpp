// Runs a grid's threads, one at a time.
//
// Blocks run in shuffled order, each to its end. Within a block the warps take shuffled turns, and a turn lasts until
// the next barrier, so a warp that reads what another has yet to write gets poison. Within a turn the lanes run one
// after another as far as the next warp instruction.
//
// A thread that has to wait keeps its stack, a fiber, and jumps straight to the next thread. One that ends leaves its
// fiber to the next, so a kernel that never waits is a plain loop.
#include "tests/simt/threads.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <boost/context/fiber.hpp>
#include <numeric>
#include <utility>

#include "core/arena.h"
#include "tests/simt/runtime.h"

namespace titanite::simt {
namespace {

// --- Whose turn it is

const Grid* grid = nullptr;

Dice& dice() {
    static Dice threads("threads");
    return threads;
}

struct {
    int64_t left;
    int64_t stride;  // has no factor in common with their number, and so comes to each once
} blocks;

struct {
    std::byte* shared;
    int warps;
    int order[32];
    int turn;
    uint32_t live[32];    // the lanes of each warp that have not ended
    Instruction barrier;  // at which threads wait
} block;

struct {
    int number;
    int turn;
    int flip;  // lane `turn ^ flip` is next
    int waiting;
    Instruction instruction;  // at which they wait
} warp;

std::string describe(const Instruction& instruction) {
    return instruction.line == 0 ? instruction.name : fmt::format("{} on line {}", instruction.name, instruction.line);
}

bool start_block() {
    if (blocks.left-- == 0) return false;
    blockIdx.x = (blockIdx.x + blocks.stride) % grid->blocks;
    poison(block.shared, grid->shared_bytes);
    for (int w = 0; w < block.warps; w++) block.live[w] = ~0U >> std::max(0, 32 * (w + 1) - grid->threads);
    return true;
}

bool start_warp() {
    if (warp.waiting > 0) {
        reject_thread(fmt::format("only {} of its warp's 32 lanes reach {}", warp.waiting, describe(warp.instruction)));
    }
    if (block.turn == block.warps) {
        if (std::exchange(block.barrier, {}).name == nullptr && !start_block()) return false;
        block.turn = 0;
    }
    // The warps that have had their turn are at the front.
    const int64_t pick = dice().below(32 * (block.warps - block.turn));
    std::swap(block.order[block.turn], block.order[block.turn + pick / 32]);
    warp = {.number = block.order[block.turn++], .flip = static_cast<int>(pick % 32)};
    return true;
}

// Sets threadIdx and blockIdx, unless the grid is done.
inline bool choose_thread() {
    while (warp.turn < 32 || start_warp()) {
        const int next = warp.turn++ ^ warp.flip;
        if ((block.live[warp.number] >> next & 1) == 0) continue;
        threadIdx.x = 32 * warp.number + next;
        return true;
    }
    return false;
}

// --- Fibers

constexpr size_t stack_bytes = 256 << 10;
constexpr size_t guard_bytes = 1 << 20;

struct Fiber {
    boost::context::fiber context;  // while it is not running
    Fiber* next_idle = nullptr;

    // For ASan, which must be told of each change of stack.
    const void* stack = nullptr;
    size_t size = 0;
    void* fake_stack = nullptr;
};

Fiber host;
Fiber* running = &host;
Fiber* previous = nullptr;
Fiber* idle = nullptr;
Fiber* waiting[1024];  // for each thread that has started and not ended

inline void arrive(boost::context::fiber&& from) {
    previous->context.swap(from);
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(running->fake_stack, &previous->stack, &previous->size);
#endif
}

inline void switch_to(Fiber* fiber) {
    if (fiber == running) return;
    previous = std::exchange(running, fiber);
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(&previous->fake_stack, fiber->stack, fiber->size);
#endif
    arrive(std::move(fiber->context).resume());
}

[[noreturn]] boost::context::fiber run_threads(boost::context::fiber&& from) {
    arrive(std::move(from));
    while (true) {
        grid->thread();
        end_copies();
        block.live[warp.number] &= ~(1U << lane());
        Fiber* next = choose_thread() ? std::exchange(waiting[threadIdx.x], nullptr) : &host;
        if (next == nullptr) continue;
        running->next_idle = std::exchange(idle, running);
        switch_to(next);
    }
}

// Fibers last as long as the process.
struct Stack {
    boost::context::stack_context context;

    boost::context::stack_context allocate() const { return context; }
    void deallocate(const boost::context::stack_context& /*context*/) const {}
};

std::byte* guarded_memory(size_t bytes) {
    std::byte* memory = reserve(guard_bytes + bytes + guard_bytes) + guard_bytes;
    require(mprotect(memory, bytes, PROT_READ | PROT_WRITE) == 0, "the host has no memory for the emulator");
    return memory;
}

Fiber* make_fiber() {
    static auto& fibers = *new std::vector<Fiber*>;
    std::byte* stack = guarded_memory(stack_bytes);
    Stack top;
    top.context.size = stack_bytes - fibers.size() % 16 * 256;  // or all would share the same few lines of the cache
    top.context.sp = stack + top.context.size;
    return fibers.emplace_back(new Fiber{{std::allocator_arg, top, run_threads}, nullptr, stack, stack_bytes});
}

inline void resume_chosen_thread() {
    Fiber* next = std::exchange(waiting[threadIdx.x], nullptr);
    if (next == nullptr) next = idle != nullptr ? std::exchange(idle, idle->next_idle) : make_fiber();
    switch_to(next);
}

inline void wait() {
    waiting[threadIdx.x] = running;
    choose_thread();
    resume_chosen_thread();
}

// The grid's part lies at the end, so that even without ASan a long overrun meets the guard.
std::byte* end_of_shared_memory() {
    constexpr size_t bytes = 256 << 10;
    static std::byte* const end = [] {
        std::byte* memory = guarded_memory(bytes);
        ASAN_POISON_MEMORY_REGION(memory, bytes + guard_bytes);
        return memory + bytes;
    }();
    return end;
}

}  // namespace

void run_grid(const Grid& launched) {
    grid = &launched;
    gridDim = dim3(grid->blocks);
    blockDim = dim3(grid->threads);
    blockIdx.x = dice().below(grid->blocks);
    blocks = {grid->blocks, 1 + dice().below(grid->blocks)};
    while (std::gcd(blocks.stride, grid->blocks) != 1) blocks.stride++;

    block.shared = end_of_shared_memory() - round_up(grid->shared_bytes, 128);
    block.turn = block.warps = (grid->threads + 31) / 32;
    std::iota(block.order, block.order + block.warps, 0);
    warp = {.turn = 32};

    ASAN_UNPOISON_MEMORY_REGION(block.shared, grid->shared_bytes);
    choose_thread();
    resume_chosen_thread();
    ASAN_POISON_MEMORY_REGION(block.shared, round_up(grid->shared_bytes, 128));
    grid = nullptr;
}

bool in_kernel() { return grid != nullptr; }

void reject_thread(const std::string& message) {
    reject(fmt::format("{}, block {}, thread {}: {}", *grid->kernel, blockIdx.x, threadIdx.x, message));
}

void meet_block(Instruction instruction) {
    if (block.barrier.name != nullptr && block.barrier != instruction) {
        reject_thread(fmt::format("a divergent barrier. It waits at {}, and others at {}", describe(instruction),
                                  describe(block.barrier)));
    }
    block.barrier = instruction;
    wait();
}

void meet_warp(Instruction instruction, void (*complete)()) {
    if (warp.waiting > 0 && warp.instruction != instruction) {
        reject_thread(fmt::format("a divergent warp. It waits at {}, and other lanes at {}", describe(instruction),
                                  describe(warp.instruction)));
    }
    warp.instruction = instruction;
    if (++warp.waiting < 32) return wait();
    complete();
    warp = {.number = warp.number, .turn = 1, .flip = lane()};  // this lane goes on, so the order is now reversed
}

void* shared_memory() { return block.shared; }

bool is_shared_memory(const void* pointer, int64_t bytes) {
    const auto* start = static_cast<const std::byte*>(pointer);
    return start >= block.shared && start + bytes <= block.shared + grid->shared_bytes;
}

}  // namespace titanite::simt
