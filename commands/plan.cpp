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

Cluster choose_cluster(const Options& options, const HostShare& host, DType dtype) {
    const bool on_cpu = options.device == "cpu";
    if (on_cpu && !options.gpu.empty()) throw InputError("--gpu and --device cpu both say what to plan for; give one");
    Cluster cluster;
    if (!options.ranks && !options.place.empty()) throw InputError("with --place, plan needs --ranks N");
    const double degrees = 1.0 * options.dp * options.fsdp.value_or(1) * options.cp * options.tp;
    const auto stage = static_cast<int64_t>(std::min<double>(degrees, most_planned_ranks));
    const double needed = 1.0 * options.pp * std::lcm(stage, std::lcm(options.ep, options.vision_tp));
    cluster.ranks = static_cast<int>(options.ranks.value_or(std::min<double>(needed, most_planned_ranks)));
    cluster.ranks_per_host = static_cast<int>(options.gpus_per_host.value_or(on_cpu ? cluster.ranks : 8));

    Hardware& hardware = cluster.hardware;
    if (on_cpu) {  // hosts like this one
        const int sharing = std::min(cluster.ranks, cluster.ranks_per_host);
        hardware = usual_cpu(dtype, static_cast<int>(options.threads.value_or(std::max(1, host.threads / sharing))));
        hardware.memory_bytes = usable_host_memory(host.memory_bytes / sharing);
    } else {
        const auto* named = std::find_if(std::begin(gpu_models), std::end(gpu_models),
                                         [&](const GpuModel& gpu) { return gpu.name == options.gpu; });
        hardware = (options.gpu.empty() ? usual_gpu : *named).hardware(dtype);
        if (options.fp8) require_fp8(hardware.name, hardware.architecture);
        cluster.transport = options.transport == "mpi" ? Transport::mpi : nccl_transport(options.deterministic);
        cluster.has_memory_for_nccl = !options.max_memory;
    }
    const auto override = [](auto& figure, std::optional<double> given, double unit) {
        if (given) figure = *given * unit;
    };
    override(hardware.memory_bytes, options.max_memory, 1 << 30);
    override(hardware.flops, options.tflops, 1e12);
    override(hardware.memory_bandwidth, options.memory_bandwidth, 1e9);
    override(hardware.link.bandwidth, options.link_bandwidth, 1e9);
    override(hardware.network.bandwidth, options.network_bandwidth, 1e9);
    override(hardware.host_bandwidth, options.host_bandwidth, 1e9);
    override(hardware.host_memory_bytes, options.max_host_memory, 1 << 30);
    override(hardware.link.latency, options.link_latency, 1e-6);
    override(hardware.network.latency, options.network_latency, 1e-6);
    return cluster;
}

void print_layouts(const std::vector<Candidate>& layouts, const Options& options, const Workload& workload,
                   Cluster cluster, int threads) {
    if (!layouts[0].fits) {
        fmt::print("No layout was found that fits in {} on {}. The smallest takes {}: {}\n",
                   format_bytes(cluster.hardware.memory_bytes), count_of(cluster.ranks, "rank"),
                   format_bytes(layouts[0].peak_bytes), layouts[0].flags);
        const std::string advice = what_would_fit(options, workload, std::move(cluster), threads);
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

// All of them, unless that is too slow.
std::vector<int> choose_ranks(const Options& options, const Rehearsal& of_each_role, const std::vector<int>& watched) {
    int64_t effort = 0;
    for (const int entry : of_each_role.entry_of) effort += of_each_role.traces[entry].effort;
    std::vector<int> ranks(of_each_role.entry_of.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    if (options.every_rank || effort <= most_effort) return ranks;
    std::erase_if(ranks, [&](int rank) {
        return of_each_role.traces[of_each_role.entry_of[rank]].rank != rank &&
               !std::binary_search(watched.begin(), watched.end(), rank);
    });
    return ranks;
}

void warn_of_surprises(const Options& options, const Planner& planner) {
    if (options.micro_tokens > planner.micro_tokens())
        log::warning(fmt::format("--micro-tokens is lowered to {}, to fit in memory", planner.micro_tokens()));
    if (std::ssize(planner.batch().samples) < planner.layout().data_ranks()) {
        log::warning(fmt::format("dp x fsdp is {}, but a step has {}, so some ranks idle; raise --batch-size",
                                 planner.layout().data_ranks(),
                                 count_of(std::ssize(planner.batch().samples), "sample")));
    }
}

}  // namespace

void run_plan(const Options& given, const World& world) {
    if (world.size() > 1)
        throw InputError("plan runs in one process. Leave out mpirun, and pass --ranks {}", world.size());
    const HostShare host = find_host_share(world);
    const Workload workload(given);
    const Cluster cluster = choose_cluster(given, host, workload.spec.dtype);
    std::vector<int> watched = watched_ranks(given, cluster.ranks);
    if (given.graph.empty() && !given.log_collectives) watched.clear();

    if (cluster.hardware.backend == Backend::cuda && given.dtype == "fp32")
        log::note("fp32 does not use the tensor cores; --dtype bf16 does, and keeps fp32 master weights");

    std::vector<Candidate> layouts;
    if (given.search_layouts) {
        layouts = search_layouts(given, workload, cluster, host.threads, layouts_shown);
        const std::vector<Candidate> savings = search_savings(layouts[0], workload, cluster);
        layouts.insert(layouts.end(), savings.begin(), savings.end());
        if (!given.json) print_layouts(layouts, given, workload, cluster, host.threads);
        if (!given.json && watched.empty()) return;
    }
    const Options& options = layouts.empty() ? given : layouts[0].options;
    Planner planner(options, workload, cluster, host.threads);
    std::optional<GraphFiles> files;
    if (!options.graph.empty()) files.emplace(options.graph);

    const std::vector<int>& few = planner.one_of_each_role();
    std::vector<int> all(cluster.ranks);
    std::iota(all.begin(), all.end(), 0);
    planner.check_memory(cluster.ranks <= most_ranks_checked ? all : few);
    warn_of_surprises(options, planner);
    const Rehearsal rehearsal = planner.rehearse(choose_ranks(options, planner.rehearse(few), watched));
    std::optional<Rehearsal> skewed;
    if (planner.layout().ep > 1) skewed = planner.rehearse(few, options.expert_skew);
    for (const int rank : watched) {
        const Graph graph = planner.record(rank, rehearsal, options.log_collectives);
        if (files) files->add(graph);
    }
    if (files) {
        files->finish();
        log::note(fmt::format("the graph of {} is in {}", count_of(std::ssize(watched), "rank"), options.graph));
    }

    const PlanReport report{options, workload, cluster, planner, rehearsal, skewed, layouts};
    if (options.json || !given.search_layouts) fmt::print("{}", options.json ? report.json() : report.text());
}

}  // namespace titanite
