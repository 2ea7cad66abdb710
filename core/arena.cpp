#include "core/arena.h"

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "core/text.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace titanite {
namespace {

// Under ASan every allocation is followed by a gap, so that an overrun cannot land in its neighbour.
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t guard_bytes = Arena::alignment;
#else
constexpr int64_t guard_bytes = 0;
#endif

constexpr int64_t endless = std::numeric_limits<int64_t>::max();  // where the last gap ends

int64_t padded(int64_t bytes) { return round_up(std::max<int64_t>(bytes, 1), Arena::alignment) + guard_bytes; }

}  // namespace

Arena::Arena(std::byte* base, int64_t capacity) : base_(base), capacity_(capacity) { gaps_[0] = endless; }

Arena::~Arena() { set_addressable(0, peak_, true); }

std::pair<int64_t, int64_t> Arena::first_gap(int64_t size) const {
    const auto gap =
        std::find_if(gaps_.begin(), gaps_.end(), [&](auto range) { return range.second - range.first >= size; });
    return gap != gaps_.end() ? *gap : *gaps_.rbegin();
}

std::pair<int64_t, int64_t> Arena::last_gap(int64_t size) const {
    const auto gap = std::find_if(std::next(gaps_.rbegin()), gaps_.rend(),
                                  [&](auto range) { return range.second - range.first >= size; });
    return gap != gaps_.rend() ? *gap : *gaps_.rbegin();
}

bool Arena::has_room(int64_t bytes) const { return padded(bytes) <= capacity_ - first_gap(padded(bytes)).first; }

std::shared_ptr<Arena::Allocation> Arena::allocate(int64_t bytes, Fit fit) {
    EXPECT(bytes >= 0);
    const int64_t size = padded(bytes);
    const auto [gap, end] = fit == Fit::first ? first_gap(size) : last_gap(size);
    const int64_t start = fit == Fit::last && end != endless ? end - size : gap;
    if (size > capacity_ - start) {
        throw RunError(
            "out of memory: this rank needs {} beyond the {} in use, and has {} in all. Lower --micro-tokens, "
            "--max-tokens or --max-pixels, or use --recompute full, --offload, or more hosts or GPUs. GPipe holds a "
            "whole batch, where 1f1b does not",
            format_bytes(size), format_bytes(used_), format_bytes(capacity_));
    }
    gaps_.erase(gap);
    if (gap < start) gaps_[gap] = start;
    if (start + size < end) gaps_[start + size] = end;
    used_ += size;
    peak_ = std::max(peak_, start + size);
    set_addressable(start, size, false);
    set_addressable(start, bytes, true);
    return std::allocate_shared<Allocation>(std::pmr::polymorphic_allocator<>(&pool_), *this, start, size);
}

void Arena::release(const Allocation& allocation) {
    const int64_t offset = allocation.offset;
    const int64_t bytes = allocation.bytes;
    most_held_ = std::max(most_held_, held());
    if (allocation.is_workspace) workspace_ -= bytes;
    used_ -= bytes;
    set_addressable(offset, bytes, false);
    int64_t end = offset + bytes;
    auto next = gaps_.lower_bound(offset);
    if (next->first == end) {
        end = next->second;
        next = gaps_.erase(next);
    }
    if (next != gaps_.begin() && std::prev(next)->second == offset) {
        std::prev(next)->second = end;
    } else {
        gaps_[offset] = end;
    }
}

void Arena::set_addressable([[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t bytes,
                            [[maybe_unused]] bool addressable) const {
#ifdef __SANITIZE_ADDRESS__
    if (base_ != nullptr)
        (addressable ? __asan_unpoison_memory_region : __asan_poison_memory_region)(base_ + offset, bytes);
#endif
}

}  // namespace titanite
