// One range of a device's memory, from which every tensor is cut.
//
// An allocation usually takes the first gap that fits. That depends only on the order of sizes asked for, so a dry run
// that has no memory behind its arena finds the same peak as a real one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <memory_resource>

#include "core/extent.h"

namespace titanite {

class Arena {
public:
    static constexpr int64_t alignment = 256;

    // Gives its bytes back when the last tensor that views them is gone.
    struct Allocation {
        Allocation(Arena& owner, int64_t start, int64_t size)
            : arena(owner), offset(start), bytes(size), number(owner.allocations_++) {}
        Allocation(const Allocation&) = delete;
        ~Allocation() { arena.release(*this); }

        // For the accounts alone: this holds neither a rank's own state nor an activation. Say so straight away.
        void count_as_workspace() {
            if (!is_workspace) arena.workspace_ += bytes;
            is_workspace = true;
        }

        Arena& arena;
        int64_t offset;
        int64_t bytes;
        int64_t number;  // unlike the offset, never used again
        bool is_workspace = false;
    };

    // `base` is null for a dry run.
    Arena(std::byte* base, int64_t capacity);
    Arena(const Arena&) = delete;
    ~Arena();

    // `last` is the far end of the last gap that fits below what is in use. Tensors that outlive those around them then
    // gather at the top, and leave one large gap instead of many.
    enum class Fit { first, last };

    std::shared_ptr<Allocation> allocate(int64_t bytes, Fit fit = Fit::first);
    bool has_room(int64_t bytes) const;

    std::byte* base() const { return base_; }
    int64_t capacity() const { return capacity_; }
    int64_t used() const { return used_; }
    int64_t peak() const { return peak_; }  // the highest offset ever in use, so gaps count

    // What is in use apart from workspace, and the most that was when something was released.
    int64_t held() const { return used_ - workspace_; }
    int64_t most_held() const { return most_held_; }

private:
    std::pair<int64_t, int64_t> first_gap(int64_t size) const;
    std::pair<int64_t, int64_t> last_gap(int64_t size) const;
    void release(const Allocation& allocation);
    void set_addressable(int64_t offset, int64_t bytes, bool addressable) const;

    std::byte* base_;
    int64_t capacity_;
    int64_t used_ = 0;
    int64_t peak_ = 0;
    int64_t workspace_ = 0;
    int64_t most_held_ = 0;
    int64_t allocations_ = 0;
    std::pmr::unsynchronized_pool_resource pool_;   // recycles the records below, which keeps malloc out of a step
    std::pmr::map<int64_t, int64_t> gaps_{&pool_};  // start -> end; the last gap has no end
};

}  // namespace titanite
