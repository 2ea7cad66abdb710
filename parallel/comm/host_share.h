// This rank's fair share of its host's cores and memory.
#pragma once

#include <cstdint>

#include "core/files.h"
#include "parallel/comm/world.h"

namespace titanite {

struct HostShare {
    int place_on_host;  // how many lower ranks are on it
    int threads;
    int64_t memory_bytes;
    int idle_cores;  // on this host: cores that the job may use but that no rank is allowed onto
};

// What the host, or the job's control group, allows all its ranks together. `root` has proc/ and sys/.
struct HostLimits {
    double cores;
    double bytes;
};
HostLimits host_limits(const fs::path& root);

std::optional<int64_t> address_space_limit();  // of this process, by `ulimit -v` or `-d`

// Every rank must call these.
HostShare find_host_share(const World& world);
std::vector<std::string> host_names(const World& world);  // of all ranks

}  // namespace titanite
