// Runs a grid's threads, one at a time.
//
// Clusters, which are mostly single blocks, run in shuffled order, each to its end. Within one the warps take shuffled
// turns, and a turn lasts until the next barrier or mbarrier, so a warp that reads what another has yet to write gets
// poison. Within a turn the lanes run one after another as far as the next warp instruction. What TMA loads mostly
// arrives only when no thread can go on without it.
//
// A thread that has to wait keeps its stack, a fiber, and jumps straight to the next thread. One that ends leaves its
// fiber to the next, so a kernel that never waits is a plain loop.
#include "tests/simt/threads.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <boost/context/fiber.hpp>
#include <numeric>
#include <span>
#include <utility>

#include "core/arena.h"
#include "tests/simt/async.h"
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
    int64_t count;
    int64_t left;
    int64_t stride;  // has no factor in common with their count, and so comes to each once
    int64_t current;
} clusters;

struct Warp {
    uint32_t ready() const { return live & ~(at_barrier | at_instruction | asleep); }

    // A bit for each lane.
    uint32_t live;
    uint32_t at_barrier;
    uint32_t at_instruction;
    uint32_t asleep;

    Instruction instruction;
    const void* awaited[32];
};

struct Block {
    bool has_ended() const { return std::ranges::none_of(warps, &Warp::live); }
    bool has_gathered() const {
        return std::ranges::all_of(warps, [](const Warp& one) { return one.at_barrier == one.live; });
    }

    std::byte* shared;
    std::span<Warp> warps;
    Instruction barrier;  // at which threads wait
    bool waits_for_cluster;
};

Warp all_warps[most_warps];
Block all_blocks[most_cluster_blocks];

struct {
    std::span<Block> blocks;
    std::span<Warp> warps;
    int order[most_warps];
    int64_t turn;
} cluster;

// Those of the running thread.
Block* block = all_blocks;
Warp* warp = all_warps;

struct {
    int turn;
    int flip;  // lane `turn ^ flip` is next
} lanes;

std::string describe(const Instruction& instruction) {
    return instruction.line == 0 ? instruction.name : fmt::format("{} on line {}", instruction.name, instruction.line);
}

bool start_cluster() {
    end_async_work();
    if (clusters.left-- == 0) return false;
    clusters.current = (clusters.current + clusters.stride) % clusters.count;
    for (const Block& one : cluster.blocks) {
        poison(one.shared, grid->shared_bytes);
        for (int w = 0; w < std::ssize(one.warps); w++)
            one.warps[w].live = ~0U >> std::max(0, 32 * (w + 1) - grid->threads);
    }
    return true;
}

// Returns whether any did open.
bool open_barriers() {
    const bool all_gathered = std::ranges::all_of(cluster.blocks, [](const Block& one) {
        return one.has_ended() || (one.waits_for_cluster && one.has_gathered());
    });
    bool opened = false;
    for (Block& one : cluster.blocks) {
        if (one.barrier.name == nullptr || !(one.waits_for_cluster ? all_gathered : one.has_gathered())) continue;
        one.barrier = {};
        for (Warp& waiter : one.warps) waiter.at_barrier = 0;
        opened = true;
    }
    return opened;
}

// In a round, each warp has a turn.
bool start_round() {
    if (deliveries_under_way() > 0 && dice().below(4) == 0) deliver(dice().below(deliveries_under_way()));
    while (std::ranges::none_of(cluster.warps, &Warp::ready)) {
        if (std::ranges::all_of(cluster.blocks, &Block::has_ended)) return start_cluster();
        if (open_barriers()) break;
        if (deliveries_under_way() == 0) reject_thread("a deadlock. No thread can go on, and nothing is on its way");
        deliver(dice().below(deliveries_under_way()));
    }
    return true;
}

bool start_warp() {
    if (warp->at_instruction != 0 && (warp->asleep | warp->ready()) == 0) {
        reject_thread(fmt::format("only {} of its warp's 32 lanes reach {}", std::popcount(warp->at_instruction),
                                  describe(warp->instruction)));
    }
    if (cluster.turn == std::ssize(cluster.warps)) {
        if (!start_round()) return false;
        cluster.turn = 0;
    }
    // The warps that have had their turn are at the front.
    const int64_t pick = dice().below(32 * (std::ssize(cluster.warps) - cluster.turn));
    std::swap(cluster.order[cluster.turn], cluster.order[cluster.turn + pick / 32]);
    const int number = cluster.order[cluster.turn++];
    warp = &all_warps[number];
    block = &all_blocks[number / block->warps.size()];
    blockIdx.x = clusters.current * grid->cluster_blocks + block_in_cluster();
    lanes = {warp->ready() == 0 ? 32 : 0, static_cast<int>(pick % 32)};
    return true;
}

// Sets threadIdx and blockIdx, unless the grid is done.
inline bool choose_thread() {
    while (lanes.turn < 32 || start_warp()) {
        if (lanes.turn == 32) continue;
        const int next = lanes.turn++ ^ lanes.flip;
        if ((warp->ready() >> next & 1) == 0) continue;
        threadIdx.x = 32 * (warp - block->warps.data()) + next;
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
Fiber* waiting[most_warps][32];  // for each thread that has started and not ended

inline Fiber*& waiting_fiber() { return waiting[warp_in_cluster()][lane()]; }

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
        warp->live &= ~(1U << lane());
        Fiber* next = choose_thread() ? std::exchange(waiting_fiber(), nullptr) : &host;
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
    Fiber* next = std::exchange(waiting_fiber(), nullptr);
    if (next == nullptr) next = idle != nullptr ? std::exchange(idle, idle->next_idle) : make_fiber();
    switch_to(next);
}

inline void wait() {
    waiting_fiber() = running;
    choose_thread();
    resume_chosen_thread();
}

// The grid's part lies at the end, so that even without ASan a long overrun meets the guard.
std::byte* end_of_shared_memory(int number) {
    constexpr size_t bytes = 256 << 10;
    static std::byte* memory[most_cluster_blocks];
    if (memory[number] == nullptr) {
        memory[number] = guarded_memory(bytes);
        ASAN_POISON_MEMORY_REGION(memory[number], bytes + guard_bytes);
    }
    return memory[number] + bytes;
}

void meet(Instruction instruction, bool whole_cluster) {
    if (block->barrier.name != nullptr && block->barrier != instruction) {
        reject_thread(fmt::format("a divergent barrier. It waits at {}, and others at {}", describe(instruction),
                                  describe(block->barrier)));
    }
    block->barrier = instruction;
    block->waits_for_cluster = whole_cluster;
    warp->at_barrier |= 1U << lane();
    wait();
}

}  // namespace

void run_grid(const Grid& launched) {
    grid = &launched;
    gridDim = dim3(grid->blocks);
    blockDim = dim3(grid->threads);
    const int64_t count = grid->blocks / grid->cluster_blocks;
    const int64_t first = dice().below(count);
    clusters = {count, count, 1 + dice().below(count), first};
    while (std::gcd(clusters.stride, count) != 1) clusters.stride++;

    const size_t warps = (grid->threads + 31) / 32;
    cluster.blocks = std::span(all_blocks).first(grid->cluster_blocks);
    cluster.warps = std::span(all_warps).first(warps * grid->cluster_blocks);
    cluster.turn = std::ssize(cluster.warps);
    std::iota(cluster.order, cluster.order + cluster.turn, 0);
    for (int b = 0; b < grid->cluster_blocks; b++) {
        all_blocks[b] = {end_of_shared_memory(b) - round_up(grid->shared_bytes, 128),
                         cluster.warps.subspan(b * warps, warps)};
        ASAN_UNPOISON_MEMORY_REGION(all_blocks[b].shared, grid->shared_bytes);
    }
    block = all_blocks;
    lanes.turn = 32;

    choose_thread();
    resume_chosen_thread();
    for (const Block& one : cluster.blocks) ASAN_POISON_MEMORY_REGION(one.shared, round_up(grid->shared_bytes, 128));
    grid = nullptr;
}

bool in_kernel() { return grid != nullptr; }

int cluster_blocks() { return grid->cluster_blocks; }
int block_in_cluster() { return static_cast<int>(block - all_blocks); }
int warp_in_cluster() { return static_cast<int>(warp - all_warps); }
bool has_ended(int number) { return all_blocks[number].has_ended(); }

void reject_thread(const std::string& message) {
    reject(fmt::format("{}, block {}, thread {}: {}", *grid->kernel, blockIdx.x, threadIdx.x, message));
}

void meet_block(Instruction instruction) { meet(instruction, false); }
void meet_cluster(Instruction instruction) { meet(instruction, true); }

void meet_warp(Instruction instruction, void (*complete)()) {
    if (warp->at_instruction != 0 && warp->instruction != instruction) {
        reject_thread(fmt::format("a divergent warp. It waits at {}, and other lanes at {}", describe(instruction),
                                  describe(warp->instruction)));
    }
    warp->instruction = instruction;
    if ((warp->at_instruction |= 1U << lane()) != ~0U) return wait();
    complete();
    warp->at_instruction = 0;
    lanes = {1, lane()};  // this lane goes on, so the order is now reversed
}

void sleep_on(const void* address) {
    warp->awaited[lane()] = address;
    warp->asleep |= 1U << lane();
    wait();
}

void wake(const void* address) {
    for (Warp& one : cluster.warps) {
        for (int i = 0; i < 32 && one.asleep != 0; i++) {
            if (one.awaited[i] == address) one.asleep &= ~(1U << i);
        }
    }
}

void* shared_memory() { return block->shared; }
std::byte* shared_memory_of(int number) { return all_blocks[number].shared; }
int shared_bytes() { return grid->shared_bytes; }

bool is_shared_memory(const void* pointer, int64_t bytes) {
    const auto* start = static_cast<const std::byte*>(pointer);
    return start >= block->shared && start + bytes <= block->shared + grid->shared_bytes;
}

}  // namespace titanite::simt
