// What the parts of the stand-in for the CUDA runtime share.
#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "core/random.h"
#include "tests/simt/simt.h"

namespace titanite::simt {

// From the environment, read at the first call into the runtime. docs/emulator.md explains each.
struct Settings {
    uint64_t seed;
    std::vector<int> gpus;  // the numbers of those that this process sees
    int architecture;
    int64_t memory;
    bool eager;
    std::string driver;
    std::string broken;
    std::string log;
};
const Settings& settings();

class Dice {
public:
    explicit Dice(std::string_view name) : random_(settings().seed, name) {}
    int64_t below(int64_t limit) { return static_cast<int64_t>(random_.bits(throws_++) % limit); }

private:
    Random random_;
    uint64_t throws_ = 0;
};

// An error that a sound program may meet. It is returned, and kept for cudaGetLastError.
cudaError_t fail(cudaError_t error);

// A line of TITANITE_SIMT_LOG. `kind` is "allocate", "wait", or the stream on which work is queued.
void log_call(std::string_view kind, std::string_view name);

int most_shared_bytes();  // for a block, once its kernel has opted in
constexpr int default_shared_bytes = 48 << 10;

// Held while streams, memory or kernels are used, and so while work runs.
using Lock = std::unique_lock<std::recursive_mutex>;
std::recursive_mutex& runtime_mutex();

int device_of(cudaStream_t stream, std::string_view call);
void finish_all_streams();

// Device memory can be touched only between these two.
void open_device_memory();
void close_device_memory();
bool is_device_memory(const void* pointer, int64_t bytes);
bool is_pinned_memory(const void* pointer, int64_t bytes);

// What memory holds before it is written: a NaN as fp32 and as bf16, and as an integer too large to be an index.
void poison(void* memory, int64_t bytes);

// Memory that cannot be touched until it is given a protection, and costs nothing until it is.
std::byte* reserve(int64_t bytes);

struct Grid {
    const std::string* kernel;
    int64_t blocks;
    int threads;
    int shared_bytes;
    int cluster_blocks;
    std::function<void()> thread;
};
void run_grid(const Grid& grid);
bool in_kernel();

}  // namespace titanite::simt
