// mbarriers, the bytes that count at them, and the proxy fence.
//
// TMA and wgmma have a view of shared memory of their own, which is a copy. Deliveries write to both, ordinary stores
// only to the original, and a fence by all of a warp's lanes brings the copy up to date. Reading where they differ is a
// fault.
#include "tests/simt/async.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/simt/hopper.h"
#include "tests/simt/runtime.h"

namespace titanite::simt {
namespace {

constexpr uint32_t first_address = 1024;  // a GPU keeps those below for itself
constexpr int most_bytes = 256 << 10;

struct View {
    alignas(16) std::byte bytes[most_bytes];
    bool awaited[most_bytes / 16];
};
View views[most_cluster_blocks];
uint32_t fenced_lanes[most_warps];
std::vector<Delivery>& deliveries = *new std::vector<Delivery>;
bool in_use = false;

View& view_of(int block) {
    if (!std::exchange(in_use, true)) {
        if (architecture() != 90) reject_thread(fmt::format("sm_{} lacks Hopper's instructions", architecture()));
        for (int b = 0; b < cluster_blocks(); b++) poison(views[b].bytes, shared_bytes());
        std::memset(fenced_lanes, 0, sizeof(fenced_lanes));
    }
    return views[block];
}

std::byte* place(int block, uint32_t address, size_t bytes) {
    if (block < 0 || block >= cluster_blocks()) reject_thread(fmt::format("its cluster has no block {}", block));
    if (address < first_address || address - first_address + bytes > static_cast<size_t>(shared_bytes()))
        reject_thread(fmt::format("{} bytes at address {} are not in shared memory", bytes, address));
    return shared_memory_of(block) + (address - first_address);
}

struct Barrier {
    int32_t bytes_left;
    uint16_t arrivals_left;
    uint16_t arrivals : 15;
    uint16_t parity : 1;
};
static_assert(sizeof(Barrier) == 8);
constexpr int most_arrivals = 32 * most_warps;  // and less than poison says

Barrier& barrier_at(int block, uint32_t address) {
    auto& barrier = *reinterpret_cast<Barrier*>(place(block, address, sizeof(Barrier)));
    if (barrier.arrivals > most_arrivals) reject_thread("an mbarrier is used before it is initialised");
    if (block != block_in_cluster() && has_ended(block)) reject_thread("an mbarrier is used after its block has ended");
    return barrier;
}

void end_phase_if_due(Barrier& barrier) {
    if (barrier.arrivals_left > 0 || barrier.bytes_left != 0) return;
    barrier.arrivals_left = barrier.arrivals;
    barrier.parity ^= 1;
    wake(&barrier);
}

void set_awaited(const Delivery& delivery, bool awaited) {
    std::fill_n(&view_of(delivery.block).awaited[(delivery.address - first_address) / 16], delivery.bytes.size() / 16,
                awaited);
}

}  // namespace

void poison_words(void* words, size_t bytes) {
    alignas(16) std::byte pattern[512];
    poison(pattern, sizeof(pattern));
    for (size_t at = 0; at < bytes; at += sizeof(pattern))
        std::memcpy(static_cast<std::byte*>(words) + at, pattern, std::min(sizeof(pattern), bytes - at));
}

uint32_t shared_address(const void* pointer) {
    if (!is_shared_memory(pointer, 1)) reject_thread(fmt::format("{} is not in shared memory", pointer));
    return static_cast<const std::byte*>(pointer) - shared_memory_of(block_in_cluster()) + first_address;
}

void init_barrier(void* barrier, int arrivals) {
    if (shared_address(barrier) % 8 != 0 || arrivals < 1 || arrivals > most_arrivals)
        reject_thread(fmt::format("an mbarrier is misaligned, or cannot count {} arrivals", arrivals));
    const auto count = static_cast<uint16_t>(arrivals);
    *static_cast<Barrier*>(barrier) = {0, count, count, 0};
}

void arrive(int block, void* barrier, int expected_bytes) {
    Barrier& state = barrier_at(block, shared_address(barrier));
    if (state.arrivals_left-- == 0) reject_thread("an mbarrier's phase gets more arrivals than it counts");
    state.bytes_left += expected_bytes;
    end_phase_if_due(state);
}

void wait_for_phase(void* barrier, int parity) {
    const Barrier& state = barrier_at(block_in_cluster(), shared_address(barrier));
    while (state.parity == parity) sleep_on(&state);
}

void send_word(int block, void* to, int word, void* barrier) {
    const auto* bytes = reinterpret_cast<const std::byte*>(&word);
    start_delivery({block, shared_address(to), shared_address(barrier), {bytes, bytes + sizeof(word)}});
}

void start_delivery(Delivery delivery) {
    barrier_at(delivery.block, delivery.barrier);
    poison_words(place(delivery.block, delivery.address, delivery.bytes.size()), delivery.bytes.size());
    set_awaited(delivery, true);
    deliveries.push_back(std::move(delivery));
}

int64_t deliveries_under_way() { return std::ssize(deliveries); }

void deliver(int64_t index) {
    std::swap(deliveries[index], deliveries.back());
    const Delivery& delivery = deliveries.back();
    std::ranges::copy(delivery.bytes, place(delivery.block, delivery.address, delivery.bytes.size()));
    std::ranges::copy(delivery.bytes, view_of(delivery.block).bytes + (delivery.address - first_address));
    set_awaited(delivery, false);
    Barrier& barrier = barrier_at(delivery.block, delivery.barrier);
    barrier.bytes_left -= static_cast<int32_t>(delivery.bytes.size());
    end_phase_if_due(barrier);
    deliveries.pop_back();
}

void fence_proxy() {
    View& view = view_of(block_in_cluster());
    uint32_t& lanes = fenced_lanes[warp_in_cluster()];
    if ((lanes |= 1U << lane()) != ~0U) return;
    lanes = 0;
    std::memcpy(view.bytes, shared_memory(), shared_bytes());
}

const std::byte* Reading::read(uint32_t address) {
    const std::byte* bytes = place(block_in_cluster(), address, 16);
    const View& view = view_of(block_in_cluster());
    if (view.awaited[(address - first_address) / 16])
        reject_thread(fmt::format("{} reads shared memory that has not arrived", reader_));
    if (std::memcmp(bytes, view.bytes + (address - first_address), 16) != 0)
        reject_thread(fmt::format("{} reads shared memory that was written with no proxy fence since", reader_));
    std::memcpy(chunks_.emplace_back(Chunk{address}).bytes, bytes, 16);
    return bytes;
}

void Reading::end() const {
    const std::byte* memory = shared_memory_of(block_in_cluster());
    for (const Chunk& chunk : chunks_) {
        if (std::memcmp(memory + (chunk.address - first_address), chunk.bytes, 16) != 0)
            reject_thread(fmt::format("shared memory was overwritten while {} was reading it", reader_));
    }
}

void end_async_work() {
    if (!std::exchange(in_use, false)) return;
    if (!deliveries.empty()) reject_thread("a block ends while bytes are on their way to its shared memory");
    end_stores();
    end_wgmmas();
}

}  // namespace titanite::simt
