// How many of the loader's threads are at work just now, for the CPU's kernels, which run on the same cores.
#pragma once

#include <atomic>

namespace titanite {

inline std::atomic<int> busy_workers = 0;

}  // namespace titanite
