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

int choose_threads(const MachineSettings& settings, const HostShare& share) {
    if (settings.threads) return static_cast<int>(*settings.threads);
    const char* asked = std::getenv("OMP_NUM_THREADS");
    const auto count = asked != nullptr ? static_cast<int>(std::strtol(asked, nullptr, 10)) : 0;
    return count > 0 ? count : share.threads;
}

// So that all ranks come to the same plan.
int64_t least_of_all(const World& world, int64_t mine) { return std::ranges::min(world.all_gather_values(mine)); }

int64_t asked_memory(const MachineSettings& settings) { return static_cast<int64_t>(*settings.max_memory * gibibyte); }

std::unique_ptr<Device> open_cpu(const MachineSettings& settings, const World& world, const HostShare& share,
                                 const ModelSpec* spec, const std::string& why) {
    const int threads = choose_threads(settings, share);
    log::note(fmt::format("device: cpu{}, {}{} of {}", why.empty() ? "" : " (" + why + ")",
                          spec == nullptr ? "" : fmt::format("{}, ", name_of(spec->dtype)),
                          count_of(world.size(), "rank"), count_of(threads, "thread")));
    if (spec != nullptr && spec->dtype == DType::bf16 && !cpu::has_bf16_instructions()) {
        log::note("this processor has no bf16 instructions, so bf16 saves memory but no time");
    }
    if (spec != nullptr && spec->tuning.fp8)
        log::note("a CPU only imitates --fp8: it rounds as a GPU would, and is slower than without");
    const int64_t fair = least_of_all(world, usable_host_memory(share.memory_bytes));
    return Device::cpu(settings.max_memory ? asked_memory(settings) : fair, threads);
}

std::unique_ptr<Device> open_device(const MachineSettings& settings, const World& world, const HostShare& share,
                                    const ModelSpec* spec) {
    if (share.idle_cores > 0) {  // a run on GPUs needs them too, to prepare its data
        log::warning(fmt::format("pinning leaves {} of this host idle; under mpirun, try --bind-to none",
                                 count_of(share.idle_cores, "core")));
    }
    GpuSearch search = find_gpu(settings, world, share.place_on_host, spec);
    if (!search.gpu) return open_cpu(settings, world, share, spec, search.why_not);

    omp_set_num_threads(choose_threads(settings, share));  // for loading weights, and for the checks' references
    log::note(fmt::format("device: cuda ({}{}), {}{}", !settings.device ? "found " : "",
                          search.gpu->gpu()->facts().name, spec != nullptr ? describe_arithmetic(*spec) + ", " : "",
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

bool choose_nccl(const MachineSettings& settings, const World& world, const Gpu& gpu) {
    const bool shared = std::ranges::max(world.all_gather_values(count_users(world, gpu))) > 1;
    if (settings.by_nccl == false) return false;
    if (!shared) return true;
    if (!settings.by_nccl) {
        log::warning("there are more ranks than GPUs, so tensors travel through the host (--transport mpi), slowly");
        return false;
    }
    // Ranks that each have their own NCCL_HOSTID look like separate hosts, which is how NCCL is tested on one GPU.
    if (std::getenv("NCCL_HOSTID") != nullptr) return true;
    throw InputError(
        "--transport nccl needs a GPU for each rank, and some share one. Start fewer, or use --transport mpi");
}

Transport choose_transport(const MachineSettings& settings, const World& world, const Device& device) {
    const bool by_nccl = device.gpu() != nullptr && choose_nccl(settings, world, *device.gpu());
    return by_nccl ? nccl_transport(settings.gpu.deterministic) : Transport::mpi;
}

Mesh::Connect connect_by(Transport transport, const World& world, Device& device) {
    if constexpr (built_with_cuda) {
        Gpu* gpu = device.gpu();
        if (transport != Transport::mpi)
            return [&world, gpu](const std::vector<int>& ranks) { return link_by_nccl(world, *gpu, ranks); };
    }
    return [&](const std::vector<int>& ranks) { return link_by_mpi(world, device, ranks); };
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

std::string describe_arithmetic(const ModelSpec& spec) {
    return fmt::format("{}{}", name_of(spec.dtype), spec.tuning.fp8 ? " with FP8 matmuls" : "");
}

Machine::Machine(const MachineSettings& settings, const LayoutSettings& asked, World& world, const ModelSpec& spec)
    : Machine(settings, choose_layout(asked, spec, host_names(world)), world, &spec) {}

Machine::Machine(const MachineSettings& settings, Layout chosen, World& world, const ModelSpec* spec)
    : hosts(host_names(world)),
      layout(std::move(chosen)),
      share(find_host_share(world)),
      data_threads(static_cast<int>(settings.threads.value_or(share.threads))),
      offload_bytes(settings.max_host_memory ? static_cast<int64_t>(*settings.max_host_memory * gibibyte)
                                             : usable_host_memory(share.memory_bytes)),
      device(open_device(settings, world, share, spec)),
      transport(choose_transport(settings, world, *device)),
      mesh(*device, layout, world.rank(), connect_by(transport, world, *device)) {
    if (layout.offload != mesh.offload())
        log::note("--offload changes nothing on a CPU, whose tensors are in the host's memory");
    if (spec != nullptr && world.size() > 1) log::note("roles [ranks] on each host:\n" + map_of_ranks(layout, hosts));
    if constexpr (built_with_cuda) {
        Gpu* gpu = device->gpu();
        if (gpu == nullptr) return;
        // The libraries take their memory first, so that what is free afterwards really is.
        gpu->take_memory(std::min(gibibyte, usable_memory(world, *gpu) / 2));
        if (transport != Transport::mpi)
            connect_peers(connections_of(mesh, transport == Transport::nccl_gathers || spec == nullptr));
        if (spec != nullptr && spec->trained && !settings.no_check) check_quickly(world, mesh, *spec);
        gpu->synchronize();
        mesh.take_wait_seconds();
        gpu->take_matmul_flops();
        const int64_t usable = usable_memory(world, *gpu);
        if (settings.max_memory && asked_memory(settings) > usable)
            log::warning(fmt::format("--max-memory is lowered to {}, which is what the GPU has", format_bytes(usable)));
        gpu->take_memory(settings.max_memory ? std::min(asked_memory(settings), usable) : usable);
    }
}

double Machine::peak_flops(DType dtype) const {
    return device->gpu() != nullptr && dtype == DType::bf16 ? device->gpu()->facts().bf16_peak : 0;
}

}  // namespace titanite
