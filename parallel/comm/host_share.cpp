#include "parallel/comm/host_share.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <limits>
#include <set>

#include "core/files.h"

namespace titanite {
namespace {

// The numbers that a system file opens with. There are none if it is missing, or says "max".
std::vector<double> numbers_in(const fs::path& path) {
    std::vector<double> numbers;
    std::ifstream file(path);
    for (double number = 0; file >> number;) numbers.push_back(number);
    return numbers;
}

// Hyperthreads share a core's arithmetic units, so they count once, as the first of the core's processors.
std::set<int> cores_of(const cpu_set_t& processors) {
    std::set<int> cores;
    for (int processor = 0; processor < CPU_SETSIZE; processor++) {
        if (!CPU_ISSET(processor, &processors)) continue;
        const auto siblings =
            numbers_in(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", processor));
        cores.insert(siblings.empty() ? processor : static_cast<int>(siblings[0]));
    }
    return cores;
}

struct Limits {
    double cores = std::numeric_limits<double>::infinity();
    double bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
};

// Containers and batch systems set limits on this process's control group, or on one above it.
Limits host_limits() {
    fs::path group;
    std::ifstream memberships("/proc/self/cgroup");
    for (std::string line; std::getline(memberships, line);) {
        if (line.starts_with("0::/")) group = line.substr(4);
    }
    Limits limits;
    for (;; group = group.parent_path()) {
        const fs::path folder = "/sys/fs/cgroup" / group;
        const auto quota = numbers_in(folder / "cpu.max");
        if (quota.size() == 2) limits.cores = std::min(limits.cores, quota[0] / quota[1]);
        for (const char* name : {"memory.max", "memory/memory.limit_in_bytes"}) {
            for (const double bytes : numbers_in(folder / name)) limits.bytes = std::min(limits.bytes, bytes);
        }
        if (!group.has_relative_path()) return limits;
    }
}

// The cores that this process could have if the launcher had not pinned it.
int allowed_cores(const cpu_set_t& pinned) {
    cpu_set_t all;
    std::memset(&all, 0xff, sizeof all);
    sched_setaffinity(0, sizeof all, &all);  // the system keeps only those that are allowed
    sched_getaffinity(0, sizeof all, &all);
    sched_setaffinity(0, sizeof pinned, &pinned);
    return static_cast<int>(cores_of(all).size());
}

}  // namespace

std::vector<std::string> host_names(const World& world) {
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    return world.all_gather(name.data());
}

HostShare find_host_share(const World& world) {
    cpu_set_t mine{};
    sched_getaffinity(0, sizeof mine, &mine);
    std::vector<std::set<int>> neighbours;  // the cores of each rank on this host, this one included
    std::set<int> taken;
    const std::vector<std::string> hosts = host_names(world);
    const std::vector<cpu_set_t> processors = world.all_gather_values(mine);
    for (int rank = 0; rank < world.size(); rank++) {
        if (hosts[rank] != hosts[world.rank()]) continue;
        neighbours.push_back(cores_of(processors[rank]));
        taken.insert(neighbours.back().begin(), neighbours.back().end());
    }

    double cores = 0;  // a core that n ranks may run on is 1/n of a core to each
    for (const int core : cores_of(mine)) {
        cores += 1.0 / std::count_if(neighbours.begin(), neighbours.end(),
                                     [&](const auto& set) { return set.contains(core); });
    }
    const Limits limits = host_limits();
    const auto ranks = static_cast<double>(neighbours.size());
    const double usable = std::min<double>(limits.cores, allowed_cores(mine));
    return {
        .place_on_host = static_cast<int>(std::count(hosts.begin(), hosts.begin() + world.rank(), hosts[world.rank()])),
        .threads = std::max(1, static_cast<int>(std::min(cores, limits.cores / ranks) + 1e-6)),
        .memory_bytes = static_cast<int64_t>(limits.bytes / ranks),
        .idle_cores = std::max(0, static_cast<int>(usable) - static_cast<int>(taken.size()))};
}

}  // namespace titanite
