// What the parts of the emulated Hopper share: work that goes on after its instruction, and its view of shared memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace titanite::simt {

// As poison(), for words of any alignment.
void poison_words(void* words, size_t bytes);

// Bytes on their way into a block's shared memory, where they count at a barrier. Their place holds poison until then.
struct Delivery {
    int block;
    uint32_t address;
    uint32_t barrier;
    std::vector<std::byte> bytes;
};
void start_delivery(Delivery delivery);
int64_t deliveries_under_way();
void deliver(int64_t index);

// Shared memory that TMA or wgmma is reading. It may not change until the wait for that work.
class Reading {
public:
    explicit Reading(const char* reader) : reader_(reader) {}

    // 16 bytes. It rejects those that have yet to arrive, or were written with no fence_proxy() since.
    const std::byte* read(uint32_t address);
    void end() const;

private:
    struct Chunk {
        uint32_t address;
        std::byte bytes[16];
    };

    const char* reader_;
    std::vector<Chunk> chunks_;
};

// At the end of a cluster. It rejects work that was never waited for.
void end_async_work();
void end_stores();
void end_wgmmas();

}  // namespace titanite::simt
