// titanite plan: what a step of train would take, in memory, traffic and time.
#include <fmt/format.h>

#include <numeric>

#include "commands/commands.h"
#include "commands/plan/layout_search.h"
#include "commands/plan/plan_report.h"
#include "commands/setup/find_gpu.h"
#include "commands/train/step_watch.h"
#include "core/log.h"
#include "core/text.h"

namespace titanite {
namespace {

constexpr int layouts_shown = 5;

// Beyond this, running every rank would take more than about 20 s of a core, or 1 GiB.
constexpr int64_t most_effort = 200'000'000;
// The memory check is some twenty dry runs, and ranks of one role differ little in it.
constexpr int most_ranks_checked = 16;

Cluster choose_cluster(const ClusterSettings& settings, const MachineSettings& machine, const LayoutSettings& layout,
                       const HostShare& host, const ModelSpec& spec) {
    const DType dtype = spec.dtype;
    const bool on_cpu = machine.device == Backend::cpu;
    if (on_cpu && !settings.gpu.empty()) throw InputError("--gpu and --device cpu both say what to plan for; give one");
    Cluster cluster;
    if (!settings.ranks && !layout.place.empty()) throw InputError("with --place, plan needs --ranks N");
    const double degrees = 1.0 * layout.dp * layout.fsdp.value_or(1) * layout.cp * layout.tp;
    const auto stage = static_cast<int64_t>(std::min<double>(degrees, most_planned_ranks));
    const double needed = 1.0 * layout.pp * std::lcm(stage, std::lcm(layout.ep, layout.vision_tp));
    cluster.ranks = static_cast<int>(settings.ranks.value_or(std::min<double>(needed, most_planned_ranks)));
    cluster.ranks_per_host = static_cast<int>(settings.gpus_per_host.value_or(on_cpu ? cluster.ranks : 8));

    Hardware& hardware = cluster.hardware;
    if (on_cpu) {  // hosts like this one
        const int sharing = std::min(cluster.ranks, cluster.ranks_per_host);
        hardware = usual_cpu(dtype, static_cast<int>(machine.threads.value_or(std::max(1, host.threads / sharing))));
        hardware.memory_bytes = usable_host_memory(host.memory_bytes / sharing);
    } else {
        const auto* named = std::find_if(std::begin(gpu_models), std::end(gpu_models),
                                         [&](const GpuModel& gpu) { return gpu.name == settings.gpu; });
        hardware = (settings.gpu.empty() ? usual_gpu : *named).hardware(dtype);
        if (spec.tuning.fp8) require_fp8(hardware.name, hardware.architecture);
        cluster.transport = machine.by_nccl == false ? Transport::mpi : nccl_transport(machine.gpu.deterministic);
        cluster.has_memory_for_nccl = !machine.max_memory;
    }
    const auto override = [](auto& figure, std::optional<double> given, double unit) {
        if (given) figure = *given * unit;
    };
    override(hardware.memory_bytes, machine.max_memory, 1 << 30);
    override(hardware.flops, settings.tflops, 1e12);
    override(hardware.memory_bandwidth, settings.memory_bandwidth, 1e9);
    override(hardware.link.bandwidth, settings.link_bandwidth, 1e9);
    override(hardware.network.bandwidth, settings.network_bandwidth, 1e9);
    override(hardware.host_bandwidth, settings.host_bandwidth, 1e9);
    override(hardware.host_memory_bytes, machine.max_host_memory, 1 << 30);
    override(hardware.link.latency, settings.link_latency, 1e-6);
    override(hardware.network.latency, settings.network_latency, 1e-6);
    return cluster;
}

void print_layouts(const std::vector<Candidate>& layouts, const LayoutSettings& settings, const Workload& workload,
                   Cluster cluster, int threads) {
    if (!layouts[0].fits) {
        fmt::print("No layout was found that fits in {} on {}. The smallest takes {}: {}\n",
                   format_bytes(cluster.hardware.memory_bytes), count_of(cluster.ranks, "rank"),
                   format_bytes(layouts[0].peak_bytes), layouts[0].flags);
        const std::string advice = what_would_fit(settings, workload, std::move(cluster), threads);
        if (!advice.empty()) fmt::print("{}\n", advice);
        return;
    }
    size_t width = 0;
    for (const Candidate& layout : layouts) width = std::max(width, layout.flags.size());
    for (const Candidate& layout : layouts) {
        fmt::print("{:{}}  # estimated {} a step, MFU {:.0f}%, {}{}\n", layout.flags, width,
                   format_seconds(layout.seconds), 100 * layout.mfu, layout.memory(),
                   layout.changes_results ? "; this changes the results" : "");
    }
}

std::vector<int> ranks_to_check(const Planner& planner, const Cluster& cluster) {
    if (cluster.ranks > most_ranks_checked) return planner.one_of_each_role();
    std::vector<int> all(cluster.ranks);
    std::iota(all.begin(), all.end(), 0);
    return all;
}

// All of them, unless that is too slow.
std::vector<int> choose_ranks(bool every_rank, const DryRuns& of_each_role, const std::vector<int>& watched) {
    int64_t effort = 0;
    for (const int entry : of_each_role.entry_of) effort += of_each_role.traces[entry].effort;
    std::vector<int> ranks(of_each_role.entry_of.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    if (every_rank || effort <= most_effort) return ranks;
    std::erase_if(ranks, [&](int rank) {
        return of_each_role.traces[of_each_role.entry_of[rank]].rank != rank &&
               !std::binary_search(watched.begin(), watched.end(), rank);
    });
    return ranks;
}

void warn_of_surprises(const BatchSettings& batch, const Planner& planner) {
    if (batch.micro_tokens > planner.micro_tokens())
        log::warning(fmt::format("--micro-tokens is lowered to {}, to fit in memory", planner.micro_tokens()));
    if (std::ssize(planner.batch().samples) < planner.layout().data_ranks()) {
        log::warning(fmt::format("dp x fsdp is {}, but a step has {}, so some ranks idle; raise --batch-size",
                                 planner.layout().data_ranks(),
                                 count_of(std::ssize(planner.batch().samples), "sample")));
    }
}

// Whether a recommender's tables should have ranks of their own is the first question about its layout. So its plan
// ends with the other answer, in short.
void print_other_placement(bool is_placed, const PlanSettings& settings, const Workload& workload,
                           const Cluster& cluster, int threads) {
    constexpr int ranks_served = 4;
    if (!is_placed && cluster.ranks < ranks_served) return;
    LayoutSettings other;
    if (!is_placed) other.place = {fmt::format("sparse=0-{}:{}", cluster.ranks - 1, ranks_served)};
    Planner planner(other, workload, cluster, threads);
    const std::vector<int> checked = ranks_to_check(planner, cluster);
    planner.check_memory(checked);
    const DryRuns runs = planner.dry_run(checked);
    fmt::print("\nFor comparison, with {}:\n{}",
               other.place.empty() ? "no layout flags" : "only --place " + other.place[0],
               PlanReport{settings, workload, cluster, planner, runs, std::nullopt, {}}.brief());
}

}  // namespace

void run_plan(const Settings& settings, const World& world) {
    if (world.size() > 1)
        throw InputError("plan runs in one process. Leave out mpirun, and pass --ranks {}", world.size());
    const HostShare host = find_host_share(world);
    const Workload workload(settings);
    const Cluster cluster =
        choose_cluster(settings.plan.cluster, settings.machine, settings.layout, host, workload.spec);
    std::vector<int> watched = watched_ranks(settings.watch, cluster.ranks);
    if (settings.watch.graph.empty() && !settings.watch.log_collectives) watched.clear();

    if (cluster.hardware.backend == Backend::cuda && workload.spec.dtype == DType::fp32)
        log::note("fp32 does not use the tensor cores; --dtype bf16 does, and keeps fp32 master weights");

    std::vector<Candidate> layouts;
    if (settings.plan.search_layouts) {
        layouts = search_layouts(settings.layout, workload, cluster, host.threads, layouts_shown);
        const std::vector<Candidate> savings = search_savings(layouts[0], workload, cluster);
        layouts.insert(layouts.end(), savings.begin(), savings.end());
        if (!settings.json) print_layouts(layouts, settings.layout, workload, cluster, host.threads);
        if (!settings.json && watched.empty()) return;
    }
    Planner planner(layouts.empty() ? settings.layout : layouts[0].settings, workload, cluster, host.threads);
    std::optional<GraphFiles> files;
    if (!settings.watch.graph.empty()) files.emplace(settings.watch.graph);

    const std::vector<int>& few = planner.one_of_each_role();
    planner.check_memory(ranks_to_check(planner, cluster));
    warn_of_surprises(settings.batch, planner);
    const DryRuns runs = planner.dry_run(choose_ranks(settings.plan.every_rank, planner.dry_run(few), watched));
    std::optional<DryRuns> skewed;
    if (planner.layout().ep > 1) skewed = planner.dry_run(few, settings.plan.expert_skew);
    for (const int rank : watched) {
        const Graph graph = planner.record(rank, runs, settings.watch.log_collectives);
        if (files) files->add(graph);
    }
    if (files) {
        files->finish();
        log::note(fmt::format("the graph of {} is in {}", count_of(std::ssize(watched), "rank"), settings.watch.graph));
    }

    const PlanReport report{settings.plan, workload, cluster, planner, runs, skewed, layouts};
    if (settings.json || !settings.plan.search_layouts) fmt::print("{}", settings.json ? report.json() : report.text());
    if (workload.spec.config.recommender && !settings.json && !settings.plan.search_layouts)
        print_other_placement(!settings.layout.place.empty(), settings.plan, workload, cluster, host.threads);
}

}  // namespace titanite
