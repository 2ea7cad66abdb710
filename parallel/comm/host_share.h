// This rank's fair share of its host's cores and memory.
#pragma once

#include <cstdint>

#include "parallel/comm/world.h"

namespace titanite {

struct HostShare {
    int place_on_host;  // how many lower ranks are on it
    int threads;
    int64_t memory_bytes;
    int idle_cores;  // on this host: cores that the job may use but that no rank is allowed onto
};

// Every rank must call these.
HostShare find_host_share(const World& world);
std::vector<std::string> host_names(const World& world);  // of all ranks

}  // namespace titanite
