#include "commands/setup/machine.h"

#include <omp.h>

#include <cstdlib>

#include "commands/check.h"
#include "commands/setup/choose_layout.h"
#include "commands/setup/find_gpu.h"
#include "commands/setup/placement.h"
#include "core/log.h"
#include "core/text.h"
#include "kernels/cpu/gemm.h"
#include "parallel/comm/mpi_link.h"
#include "parallel/comm/nccl.h"
#include "parallel/connections.h"

namespace titanite {
namespace {

constexpr int64_t gibibyte = 1 << 30;

int choose_threads(const Options& options, const HostShare& share) {
    if (options.threads) return static_cast<int>(*options.threads);
    const char* asked = std::getenv("OMP_NUM_THREADS");
    const auto count = asked != nullptr ? static_cast<int>(std::strtol(asked, nullptr, 10)) : 0;
    return count > 0 ? count : share.threads;
}

// So that all ranks come to the same plan.
int64_t least_of_all(const World& world, int64_t mine) { return std::ranges::min(world.all_gather_values(mine)); }

int64_t asked_memory(const Options& options) { return static_cast<int64_t>(*options.max_memory * gibibyte); }

std::unique_ptr<Device> open_cpu(const Options& options, const World& world, const HostShare& share,
                                 const std::string& why) {
    const int threads = choose_threads(options, share);
    log::note(fmt::format("device: cpu{}, {}{} of {}", why.empty() ? "" : " (" + why + ")",
                          options.dtype == "auto" ? "" : options.dtype + ", ", count_of(world.size(), "rank"),
                          count_of(threads, "thread")));
    if (options.dtype == "bf16" && !cpu::has_bf16_instructions()) {
        log::note("this processor has no bf16 instructions, so bf16 saves memory but no time");
    }
    if (options.fp8) log::note("a CPU only imitates --fp8: it rounds as a GPU would, and is slower than without");
    if (options.offload != "none")
        log::note("--offload changes nothing on a CPU, whose tensors are in the host's memory");
    const int64_t fair = least_of_all(world, usable_host_memory(share.memory_bytes));
    return Device::cpu(options.max_memory ? asked_memory(options) : fair, threads);
}

std::unique_ptr<Device> open_device(const Options& options, const World& world, const HostShare& share,
                                    const ModelSpec* spec) {
    if (share.idle_cores > 0) {  // a run on GPUs needs them too, to prepare its data
        log::warning(fmt::format("pinning leaves {} of this host idle; under mpirun, try --bind-to none",
                                 count_of(share.idle_cores, "core")));
    }
    GpuSearch search = find_gpu(options, world, share.place_on_host, spec);
    if (!search.gpu) return open_cpu(options, world, share, search.why_not);

    omp_set_num_threads(choose_threads(options, share));  // for loading weights, and for the checks' references
    log::note(fmt::format("device: cuda ({}{}), {}{}", options.device == "auto" ? "found " : "",
                          search.gpu->gpu()->facts().name,
                          spec != nullptr ? options.dtype + (options.fp8 ? " with FP8 matmuls, " : ", ") : "",
                          count_of(world.size(), "rank")));
    if (spec != nullptr && spec->dtype == DType::fp32)
        log::note("fp32 does not use the tensor cores; --dtype bf16 does, and keeps fp32 master weights");
    return std::move(search.gpu);
}

// How many ranks use this rank's GPU, itself included.
int64_t count_users(const World& world, const Gpu& gpu) {
    const auto all = world.all_gather_values(gpu.facts().uuid);
    return std::count(all.begin(), all.end(), gpu.facts().uuid);
}

bool choose_nccl(const Options& options, const World& world, const Gpu& gpu) {
    const bool shared = std::ranges::max(world.all_gather_values(count_users(world, gpu))) > 1;
    if (options.transport == "mpi") return false;
    if (!shared) return true;
    if (options.transport == "auto") {
        log::warning("there are more ranks than GPUs, so tensors travel through the host (--transport mpi), slowly");
        return false;
    }
    // Ranks that each have their own NCCL_HOSTID look like separate hosts, which is how NCCL is tested on one GPU.
    if (std::getenv("NCCL_HOSTID") != nullptr) return true;
    throw InputError(
        "--transport nccl needs a GPU for each rank, and some share one. Start fewer, or use --transport mpi");
}

Transport choose_transport(const Options& options, const World& world, const Device& device) {
    const bool by_nccl = device.gpu() != nullptr && choose_nccl(options, world, *device.gpu());
    return by_nccl ? nccl_transport(options.deterministic) : Transport::mpi;
}

Mesh::Connect connect_by(Transport transport, const World& world, Device& device) {
    if constexpr (built_with_cuda) {
        Gpu* gpu = device.gpu();
        if (transport != Transport::mpi)
            return [&world, gpu](const std::vector<int>& ranks) { return link_by_nccl(world, *gpu, ranks); };
    }
    return [&](const std::vector<int>& ranks) { return link_by_mpi(world, device, ranks); };
}

// It has as many kinds of group as the ranks allow: of neighbours, of ranks that lie apart, and of a placed tower,
// whose members are in another order.
Layout layout_to_check(int ranks, const std::vector<std::string>& hosts) {
    Layout layout = place_towers({}, hosts, true);
    for (int rank = ranks - 1; rank >= 0; rank--) layout.lists[static_cast<int>(Tower::vision)].push_back(rank);
    for (int* degree : {&layout.tp, &layout.pipeline.stages, &layout.cp, &layout.dp}) {
        while (ranks > 1 && (*degree == 1 || ranks % *degree != 0)) ++*degree;
        ranks /= *degree;
    }
    layout.fsdp = ranks;
    return layout;
}

// This rank's share of what is free. cuBLASLt, cuDNN and NCCL load kernels and make buffers as they go, so some is
// left.
[[maybe_unused]] inline int64_t usable_memory(const World& world, Gpu& gpu) {
    const int64_t users = count_users(world, gpu);  // which also waits until the others have taken theirs
    const int64_t held = gpu.arena().capacity();
    const int64_t mine = held + (gpu.available_memory() - held) / users;
    return least_of_all(world, mine - std::min(2 * gibibyte, mine / 8));
}

}  // namespace

Machine::Machine(const Options& options, World& world, const ModelSpec* spec)
    : hosts(host_names(world)),
      layout(options.command == Command::check ? layout_to_check(world.size(), hosts)
                                               : choose_layout(options, world.size(), spec, hosts)),
      share(find_host_share(world)),
      device(open_device(options, world, share, spec)),
      transport(choose_transport(options, world, *device)),
      mesh(*device, layout, world.rank(), connect_by(transport, world, *device)) {
    if (spec != nullptr && world.size() > 1) log::note("roles [ranks] on each host:\n" + map_of_ranks(layout, hosts));
    if constexpr (built_with_cuda) {
        Gpu* gpu = device->gpu();
        if (gpu == nullptr) return;
        // The libraries take their memory first, so that what is free afterwards really is.
        gpu->take_memory(std::min(gibibyte, usable_memory(world, *gpu) / 2));
        if (transport != Transport::mpi)
            connect_peers(
                connections_of(mesh, transport == Transport::nccl_gathers || options.command == Command::check));
        if (spec != nullptr && spec->trained && !options.no_check) check_quickly(world, mesh, *spec);
        gpu->synchronize();
        mesh.take_wait_seconds();
        gpu->take_product_flops();
        const int64_t usable = usable_memory(world, *gpu);
        if (options.max_memory && asked_memory(options) > usable)
            log::warning(fmt::format("--max-memory is lowered to {}, which is what the GPU has", format_bytes(usable)));
        gpu->take_memory(options.max_memory ? std::min(asked_memory(options), usable) : usable);
    }
}

double Machine::peak_flops(DType dtype) const {
    return device->gpu() != nullptr && dtype == DType::bf16 ? device->gpu()->facts().bf16_peak : 0;
}

}  // namespace titanite
