#include "parallel/comm/host_share.h"

#include <fmt/core.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <limits>
#include <set>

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

// What is left of the limit on address space. Threads' stacks, the heap and libraries will want some too.
double usable_address_space() {
    const std::optional<int64_t> limit = address_space_limit();
    if (!limit) return std::numeric_limits<double>::infinity();
    const std::vector<double> pages = numbers_in("/proc/self/statm");
    const double taken = pages.empty() ? 0 : pages[0] * static_cast<double>(sysconf(_SC_PAGESIZE));
    const double left = std::max(0.0, static_cast<double>(*limit) - taken);
    return left - std::min(left / 2, 4e9);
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

// Containers and batch systems set limits on this process's control group, or on one above it. Version 1 of control
// groups has a tree for each controller, and version 2 has one tree, whose line names none.
HostLimits host_limits(const fs::path& root) {
    HostLimits limits{std::numeric_limits<double>::infinity(),
                      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE))};
    std::ifstream memberships(root / "proc/self/cgroup");
    for (std::string number, controllers, path; std::getline(memberships, number, ':') &&
                                                std::getline(memberships, controllers, ':') &&
                                                std::getline(memberships, path);) {
        for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
            const fs::path folder = root / "sys/fs/cgroup" / controllers / group;
            std::vector<double> quota;  // and its period
            for (const char* name : {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"})
                std::ranges::copy(numbers_in(folder / name), std::back_inserter(quota));
            if (quota.size() == 2 && quota[0] > 0) limits.cores = std::min(limits.cores, quota[0] / quota[1]);
            for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
                for (const double bytes : numbers_in(folder / name)) limits.bytes = std::min(limits.bytes, bytes);
            }
            if (group.empty()) break;
        }
    }
    return limits;
}

std::optional<int64_t> address_space_limit() {
    rlimit all{};
    rlimit data{};
    getrlimit(RLIMIT_AS, &all);
    getrlimit(RLIMIT_DATA, &data);
    const rlim_t least = std::min(all.rlim_cur, data.rlim_cur);
    return least > INT64_MAX ? std::nullopt : std::optional(static_cast<int64_t>(least));
}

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
    const HostLimits limits = host_limits("/");
    const auto ranks = static_cast<double>(neighbours.size());
    const double usable = std::min<double>(limits.cores, allowed_cores(mine));
    return {
        .place_on_host = static_cast<int>(std::count(hosts.begin(), hosts.begin() + world.rank(), hosts[world.rank()])),
        .threads = std::max(1, static_cast<int>(std::min(cores, limits.cores / ranks) + 1e-6)),
        .memory_bytes = static_cast<int64_t>(std::min(limits.bytes / ranks, usable_address_space())),
        .idle_cores = std::max(0, static_cast<int>(usable) - static_cast<int>(taken.size()))};
}

}  // namespace titanite
