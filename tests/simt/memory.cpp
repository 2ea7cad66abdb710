// Device memory, pinned memory, and the copies between them.
//
// Device memory is the host's, but protected except while a stream's work runs. An allocation starts as mere address
// space. The first touch of a part faults, and the fault's handler poisons the allocation up to there.
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "core/arena.h"
#include "tests/simt/runtime.h"
#include "tests/simt/threads.h"

namespace titanite::simt {
namespace {

// Huge pages make a change of protection cheap.
constexpr int64_t page = 2 << 20;

struct Allocation {
    std::byte* mapping;
    std::byte* pages;  // inside the mapping, with some of it left on either side as a guard
    std::byte* start;  // as late in the pages as its alignment allows, so that an overrun meets the guard
    int64_t bytes;
    int device;
    int64_t poisoned = 0;  // of the pages, in bytes

    int64_t span() const { return round_up(bytes, page); }
    bool holds(const void* pointer, int64_t count) const {
        const auto offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(start);
        return count >= 0 && count <= bytes && offset <= static_cast<uintptr_t>(bytes - count);
    }
};
using Allocations = std::vector<Allocation>;

// Never freed, since the destructors of other files' statics may free memory.
Allocations& device_memory = *new Allocations;
Allocations& pinned_memory = *new Allocations;
bool is_open = false;
double charged_share = 0;  // of the memory, to libraries
struct sigaction other_handler {};

Allocation* find(Allocations& allocations, const void* pointer, int64_t bytes) {
    for (Allocation& allocation : allocations) {
        if (allocation.holds(pointer, bytes)) return &allocation;
    }
    return nullptr;
}

void protect(std::byte* pages, int64_t bytes, bool open) {
    require(mprotect(pages, bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE) == 0, "the host refuses mprotect");
}

void poison_up_to(Allocation& allocation, const void* end) {
    const int64_t bytes = round_up(static_cast<const std::byte*>(end) - allocation.pages, page) - allocation.poisoned;
    if (bytes <= 0) return;
    std::byte* fresh = allocation.pages + allocation.poisoned;
    protect(fresh, bytes, true);
    poison(fresh, bytes);
    protect(fresh, bytes, is_open);
    allocation.poisoned += bytes;
}

void on_fault(int /*signal*/, siginfo_t* fault, void* /*context*/) {
    auto* address = static_cast<std::byte*>(fault->si_addr);
    if (Allocation* allocation = find(device_memory, address, 1)) {
        require(is_open, "the host touched device memory, at byte {} of a cudaMalloc of {}. Only a stream's work can",
                address - allocation->start, allocation->bytes);
        poison_up_to(*allocation, address + 1);
    } else if (in_kernel()) {
        if (fault->si_code == SI_KERNEL) reject_thread("a misaligned address, or a wild one");
        reject_thread(fmt::format("illegal address {}, outside device and shared memory", fault->si_addr));
    } else {
        sigaction(SIGSEGV, &other_handler, nullptr);  // which gets the fault when the instruction is tried again
    }
}

// Once is not enough: MPI and doctest put in handlers of their own.
void catch_faults() {
    struct sigaction ours {};
    struct sigaction before {};
    ours.sa_sigaction = on_fault;
    ours.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &ours, &before);
    if (before.sa_sigaction != on_fault) other_handler = before;
}

void set_open(bool open) {
    catch_faults();
    is_open = open;
    for (const Allocation& allocation : device_memory) protect(allocation.pages, allocation.poisoned, open);
}

Allocation& allocate(Allocations& allocations, int64_t bytes) {
    Allocation allocation{.bytes = bytes, .device = current_device()};
    allocation.mapping = reserve(allocation.span() + 3 * page);
    allocation.pages = allocation.mapping + 2 * page - reinterpret_cast<uintptr_t>(allocation.mapping) % page;
    allocation.start = allocation.pages + allocation.span() - round_up(bytes, 256);
    return allocations.emplace_back(allocation);
}

cudaError_t release(Allocations& allocations, void* pointer, const char* call) {
    if (pointer == nullptr) return cudaSuccess;
    const Lock lock(runtime_mutex());
    const Allocation* found = find(allocations, pointer, 0);
    require(found != nullptr && found->start == pointer, "{}: {} was not allocated, or is already free", call, pointer);
    require_no_pending_chain(call);
    finish_all_streams();
    munmap(found->mapping, found->span() + 3 * page);
    allocations.erase(allocations.begin() + (found - allocations.data()));
    return cudaSuccess;
}

int64_t free_bytes() {
    int64_t bytes = settings().memory - static_cast<int64_t>(charged_share * static_cast<double>(settings().memory));
    for (const Allocation& allocation : device_memory) {
        if (allocation.device == current_device()) bytes -= allocation.bytes;
    }
    return bytes;
}

// From the first byte of the first row to the last of the last.
int64_t extent(size_t pitch, size_t width, size_t rows, const char* call) {
    require(width <= pitch, "{}: rows of {} bytes are wider than their pitch of {}", call, width, pitch);
    require(rows == 1 || pitch <= INT32_MAX, "{}: a pitch of {} bytes is too large", call, pitch);
    return static_cast<int64_t>((rows - 1) * pitch + width);
}

void require_side(bool on_device, const void* pointer, int64_t bytes, const std::string& what) {
    require(is_device_memory(pointer, 1) == on_device, "{} is {}device memory: the copy has the wrong direction", what,
            on_device ? "not " : "");
    if (on_device) require_device_memory(pointer, bytes, 1, what);
    require(on_device || is_pinned_memory(pointer, bytes),
            "{} is pageable memory, in whole or in part, so the copy may stall the host. Use cudaHostAlloc", what);
}

cudaError_t copy(const char* call, void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                 size_t rows, cudaMemcpyKind kind, cudaStream_t stream) {
    const Lock lock(runtime_mutex());
    device_of(stream, call);
    if (width == 0 || rows == 0) return cudaSuccess;
    const bool guess = kind == cudaMemcpyDefault;
    const bool within = kind == cudaMemcpyDeviceToDevice;
    require_side(guess ? is_device_memory(to, 1) : within || kind == cudaMemcpyHostToDevice, to,
                 extent(to_pitch, width, rows, call), fmt::format("{}: the destination", call));
    require_side(guess ? is_device_memory(from, 1) : within || kind == cudaMemcpyDeviceToHost, from,
                 extent(from_pitch, width, rows, call), fmt::format("{}: the source", call));
    enqueue(stream, fmt::format("{}{}", call, is_device_memory(from, 1) ? "" : " from the host"), [=] {
        for (size_t row = 0; row < rows; row++) {
            auto* target = static_cast<std::byte*>(to) + row * to_pitch;
            const auto* source = static_cast<const std::byte*>(from) + row * from_pitch;
            require(target + width <= source || source + width <= target, "{}: source and destination overlap", call);
            std::memcpy(target, source, width);
        }
    });
    return cudaSuccess;
}

cudaError_t fill(const char* call, void* to, size_t pitch, int value, size_t width, size_t rows, cudaStream_t stream) {
    const Lock lock(runtime_mutex());
    device_of(stream, call);
    if (width == 0 || rows == 0) return cudaSuccess;
    require_device_memory(to, extent(pitch, width, rows, call), 1, fmt::format("{}: the destination", call));
    enqueue(stream, call, [=] {
        for (size_t row = 0; row < rows; row++) std::memset(static_cast<std::byte*>(to) + row * pitch, value, width);
    });
    return cudaSuccess;
}

[[noreturn]] void reject_plain(const char* call) {
    reject(fmt::format("{0} runs on the legacy stream, for which no other waits. Use {0}Async", call));
}

}  // namespace

void open_device_memory() { set_open(true); }
void close_device_memory() { set_open(false); }
bool is_device_memory(const void* pointer, int64_t bytes) { return find(device_memory, pointer, bytes) != nullptr; }
bool is_pinned_memory(const void* pointer, int64_t bytes) { return find(pinned_memory, pointer, bytes) != nullptr; }

void require_device_memory(const void* pointer, int64_t bytes, int64_t alignment, const std::string& what) {
    const Lock lock(runtime_mutex());
    require(is_device_memory(pointer, 0), "{} ({}) is not device memory", what, pointer);
    Allocation* allocation = find(device_memory, pointer, bytes);
    require(allocation != nullptr, "{} ({} bytes) runs past the end of its device memory", what, bytes);
    require(reinterpret_cast<uintptr_t>(pointer) % alignment == 0, "{} ({}) is not aligned to {} bytes", what, pointer,
            alignment);
    // So that the work may hand the range to a system call, which gets an error where we would get a fault.
    poison_up_to(*allocation, static_cast<const std::byte*>(pointer) + bytes);
}

// It also writes the arena's gaps, to which ASan would object.
__attribute__((no_sanitize("address", "undefined"))) void poison(void* memory, int64_t bytes) {
    using Words = uint32_t __attribute__((vector_size(16)));
    constexpr uint32_t word = 0x7fc57fc5;
    for (int64_t i = 0; i < (bytes + 15) / 16; i++) static_cast<Words*>(memory)[i] = Words{word, word, word, word};
}

std::byte* reserve(int64_t bytes) {
    void* mapping = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(mapping != MAP_FAILED, "the host has no {} bytes of address space", bytes);  // NOLINT(*-no-int-to-ptr)
    return static_cast<std::byte*>(mapping);
}

bool charge_memory(int64_t bytes) {
    const Lock lock(runtime_mutex());
    const double share = static_cast<double>(bytes) / static_cast<double>(int64_t{80} << 30);
    if (share * static_cast<double>(settings().memory) > static_cast<double>(free_bytes())) return false;
    charged_share += share;
    return true;
}

}  // namespace titanite::simt

using namespace titanite::simt;

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
    const Lock lock(runtime_mutex());
    require_no_pending_chain("cudaMalloc");
    log_call("allocate", "cudaMalloc");
    if (bytes > static_cast<size_t>(free_bytes())) return fail(cudaErrorMemoryAllocation);
    *pointer = nullptr;
    if (bytes == 0) return cudaSuccess;
    const Allocation& allocation = allocate(device_memory, static_cast<int64_t>(bytes));
    madvise(allocation.pages, allocation.span(), MADV_HUGEPAGE);
    catch_faults();
    *pointer = allocation.start;
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
    const Lock lock(runtime_mutex());
    require_no_pending_chain("cudaHostAlloc");
    log_call("allocate", "cudaHostAlloc");
    const Allocation& allocation = allocate(pinned_memory, static_cast<int64_t>(bytes));
    protect(allocation.pages, allocation.span(), true);
    *pointer = allocation.start;
    return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) { return release(device_memory, pointer, "cudaFree"); }
cudaError_t cudaFreeHost(void* pointer) { return release(pinned_memory, pointer, "cudaFreeHost"); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    const Lock lock(runtime_mutex());
    *free = free_bytes();
    *total = settings().memory;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    return copy("cudaMemcpyAsync", to, bytes, from, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t rows,
                              cudaMemcpyKind kind, cudaStream_t stream) {
    return copy("cudaMemcpy2DAsync", to, to_pitch, from, from_pitch, width, rows, kind, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
    return fill("cudaMemsetAsync", to, bytes, value, bytes, 1, stream);
}

cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t rows, cudaStream_t stream) {
    return fill("cudaMemset2DAsync", to, pitch, value, width, rows, stream);
}

cudaError_t cudaMemcpy(void* /*to*/, const void* /*from*/, size_t /*bytes*/, cudaMemcpyKind /*kind*/) {
    reject_plain("cudaMemcpy");
}

cudaError_t cudaMemset(void* /*to*/, int /*value*/, size_t /*bytes*/) { reject_plain("cudaMemset"); }
