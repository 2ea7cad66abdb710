// What a kernel's thread can ask of the emulator. builtins.h and ptx.cuh put CUDA's names on it.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <cstring>
#include <string>

// Of the thread that is running. There is only ever one.
inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

namespace titanite::simt {

inline int lane() { return static_cast<int>(threadIdx.x % 32); }

constexpr int most_cluster_blocks = 4;
constexpr int most_warps = 32 * most_cluster_blocks;

int cluster_blocks();
int block_in_cluster();
int warp_in_cluster();
bool has_ended(int block);

// As reject(), and says which kernel, block and thread.
[[noreturn]] void reject_thread(const std::string& message);

// What a thread has stopped at. Threads that meet must agree on it.
struct Instruction {
    const char* name = nullptr;
    int line = 0;  // 0 if it may be any instruction of that name

    bool operator==(const Instruction& other) const {
        return line == other.line && (name == other.name || std::strcmp(name, other.name) == 0);
    }
};

// Returns when every thread of the block has come to it or ended.
void meet_block(Instruction instruction);
void meet_cluster(Instruction instruction);

// Returns after some other thread, or a delivery, has called wake() with that address.
void sleep_on(const void* address);
void wake(const void* address);

// Returns when all 32 lanes have come to it. The last of them calls `complete` first, which does the warp's work.
void meet_warp(Instruction instruction, void (*complete)());

// Each lane gives a value, and gets those of all.
const uint64_t* exchange(const char* name, unsigned mask, uint64_t value);

void* shared_memory();
std::byte* shared_memory_of(int block);
int shared_bytes();
bool is_shared_memory(const void* pointer, int64_t bytes);

void start_copy(void* shared, const void* global, int bytes);
void commit_group();
void wait_group(int pending);
void end_copies();  // at the end of a thread

void ldmatrix(uint32_t* registers, const void* row, bool transposed, int line);
void mma_m16n8k16(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, int line);

}  // namespace titanite::simt
