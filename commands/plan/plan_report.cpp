#include "commands/plan/plan_report.h"

#include <fmt/format.h>

#include "commands/setup/choose_layout.h"
#include "commands/setup/machine.h"
#include "core/json.h"
#include "core/text.h"
#include "model/recommender/recommender.h"
#include "model/recommender/sharding.h"

namespace titanite {
namespace {

// One kind of call in one kind of group.
struct Traffic {
    std::string group;
    Op op = Op::kernel;
    int64_t members = 0;
    int64_t sent = 0;  // by all ranks together, as is the next
    int64_t across_hosts = 0;
    int64_t calls = 0;  // of the rank that spends longest in them, as are the next two
    double seconds = 0;
    double stall = 0;
};

// How many of the job's ranks each entry stands for.
std::vector<int64_t> weights_of(const DryRuns& runs) {
    std::vector<int64_t> weights(runs.traces.size());
    for (const int entry : runs.entry_of) weights[entry]++;
    return weights;
}

// The heaviest first.
std::vector<Traffic> sum_traffic(const DryRuns& runs) {
    std::map<std::pair<std::string, Op>, Traffic> kinds;
    const std::vector<int64_t> weights = weights_of(runs);
    for (size_t entry = 0; entry < runs.traces.size(); entry++) {
        const Trace& trace = runs.traces[entry];
        std::map<std::pair<int, Op>, Traffic> mine;
        for (size_t index = 0; index < trace.calls.size(); index++) {
            const Trace::Call& call = trace.calls[index];
            Traffic& sum = mine[{call.group, call.is_collective() ? call.op : Op::send_recv}];
            sum.calls++;
            sum.sent += call.sent;
            sum.across_hosts += call.across_hosts;
            sum.seconds += call.seconds;
            sum.stall += runs.played[entry].calls[index].stall;
        }
        for (const auto& [key, sum] : mine) {
            const auto& [name, members] = trace.groups[key.first];
            const bool between_towers = key.second == Op::send_recv && members.size() == runs.entry_of.size() &&
                                        name.find("pp") == std::string::npos;
            const std::string group = between_towers ? "all" : name;
            Traffic& kind = kinds.try_emplace({group, key.second}, Traffic{group, key.second}).first->second;
            kind.members = key.second == Op::send_recv ? 2 : std::ssize(members);
            kind.sent += weights[entry] * sum.sent;
            kind.across_hosts += weights[entry] * sum.across_hosts;
            if (sum.seconds >= kind.seconds)
                std::tie(kind.calls, kind.seconds, kind.stall) = std::tie(sum.calls, sum.seconds, sum.stall);
        }
    }
    std::vector<Traffic> list;
    list.reserve(kinds.size());
    for (auto& entry : kinds) list.push_back(std::move(entry.second));
    std::stable_sort(list.begin(), list.end(), [](const Traffic& a, const Traffic& b) { return a.sent > b.sent; });
    return list;
}

int64_t across_hosts(const std::vector<Traffic>& traffic) {
    int64_t sum = 0;
    for (const Traffic& kind : traffic) sum += kind.across_hosts;
    return sum;
}

// The share of the time of FSDP's gathers and sums in which the kernels go on; nothing if there are none.
std::optional<double> fsdp_hidden(const DryRuns& runs) {
    const std::vector<int64_t> weights = weights_of(runs);
    double seconds = 0;
    double stall = 0;
    for (size_t entry = 0; entry < runs.traces.size(); entry++) {
        const Trace& trace = runs.traces[entry];
        for (size_t index = 0; index < trace.calls.size(); index++) {
            const Trace::Call& call = trace.calls[index];
            if (call.is_exchange || call.op == Op::all_reduce) continue;
            if (trace.groups[call.group].name.find("fsdp") == std::string::npos) continue;
            seconds += static_cast<double>(weights[entry]) * call.seconds;
            stall += static_cast<double>(weights[entry]) * runs.played[entry].calls[index].stall;
        }
    }
    return seconds > 0 ? std::optional(std::max(0.0, 1 - stall / seconds)) : std::nullopt;
}

// The share of the step for which the decoder's ranks would idle even if calls took no time.
double bubble(const DryRuns& runs, const Layout& layout) {
    double step = 0;
    for (const PlayedRank& rank : play(runs.traces, Wires::instant)) step = std::max(step, rank.end);
    const int places = layout.size_of(Tower::decoder);
    double busy = 0;
    for (int place = 0; place < places; place++)
        busy += runs.traces[runs.entry_of[layout.rank_at(Tower::decoder, place)]].work / step;
    return std::max(0.0, 1 - busy / places);
}

const Trace& busiest(const DryRuns& runs) {
    return *std::max_element(runs.traces.begin(), runs.traces.end(),
                             [](const Trace& a, const Trace& b) { return a.work < b.work; });
}

int64_t launches(const Trace& trace) {
    int64_t sum = 0;
    for (const KernelTotal& kernel : trace.kernels) sum += kernel.launches;
    return sum;
}

// The first column is set to the left, and the others to the right.
class Table {
public:
    void add(std::vector<std::string> row) {
        widths_.resize(row.size());
        for (size_t i = 0; i < row.size(); i++) widths_[i] = std::max(widths_[i], row[i].size());
        rows_.push_back(std::move(row));
    }

    std::string text() const {
        std::string lines;
        for (const std::vector<std::string>& row : rows_) {
            lines += fmt::format("\n{:<{}}", row[0], widths_[0]);
            for (size_t i = 1; i < row.size(); i++) lines += fmt::format("  {:>{}}", row[i], widths_[i]);
        }
        return lines + "\n";
    }

private:
    std::vector<std::vector<std::string>> rows_;
    std::vector<size_t> widths_;
};

std::string bytes_or_dash(int64_t bytes) { return bytes == 0 ? "-" : format_bytes(bytes); }

std::string memory_table(const DryRuns& runs, const Layout& layout, int64_t memory_bytes) {
    struct Role {
        std::string name;
        int64_t ranks = 0;
        Footprint largest;
    };
    std::vector<Role> roles;
    for (int rank = 0; rank < std::ssize(runs.entry_of); rank++) {
        const std::string name = layout.role_of(rank);
        auto role = std::find_if(roles.begin(), roles.end(), [&](const Role& other) { return other.name == name; });
        if (role == roles.end()) role = roles.insert(role, {name});
        role->ranks++;
        const Footprint& footprint = runs.footprints[runs.entry_of[rank]];
        if (footprint.peak > role->largest.peak) role->largest = footprint;
    }
    Table table;
    table.add(
        {"memory of a rank", "ranks", "weights", "gradients", "optimizer", "activations", "workspace", "peak", "full"});
    for (const auto& [name, ranks, f] : roles) {
        table.add({name, format_count(ranks), bytes_or_dash(f.weights), bytes_or_dash(f.gradients),
                   bytes_or_dash(f.optimizer), bytes_or_dash(f.activations), bytes_or_dash(f.workspace),
                   format_bytes(f.peak), fmt::format("{:.0f}%", 100.0 * f.peak / std::max<int64_t>(memory_bytes, 1))});
    }
    return table.text();
}

std::string traffic_table(const std::vector<Traffic>& traffic) {
    if (traffic.empty()) return "";
    Table table;
    table.add({"traffic", "members", "calls", "all ranks send", "across hosts", "est. time", "est. waiting"});
    for (const Traffic& kind : traffic) {
        table.add({fmt::format("{}: {}", kind.group, name_of(kind.op)), format_count(kind.members),
                   format_count(kind.calls), bytes_or_dash(kind.sent), bytes_or_dash(kind.across_hosts),
                   format_seconds(kind.seconds), format_seconds(kind.stall)});
    }
    return table.text();
}

std::string kernel_table(const Trace& trace) {
    std::vector<KernelTotal> kernels = trace.kernels;
    KernelTotal all{"all"};
    for (const KernelTotal& kernel : kernels) all += kernel;
    kernels.push_back(all);
    Table table;
    table.add(
        {fmt::format("kernels of rank {}", trace.rank), "calls", "launches", "GFLOP", "bytes moved", "est. time"});
    for (const KernelTotal& kernel : kernels) {
        table.add({kernel.name, format_count(kernel.calls), format_count(kernel.launches),
                   fmt::format("{:.1f}", kernel.flops / 1e9), format_bytes(kernel.bytes),
                   format_seconds(kernel.seconds)});
    }
    return table.text();
}

}  // namespace

std::string format_seconds(double seconds) {
    if (seconds >= 0.9995) return fmt::format("{:.2f} s", seconds);
    return fmt::format("{:.{}f} ms", 1e3 * seconds, seconds >= 0.01 ? 0 : 2);
}

std::string PlanReport::text() const {
    const Hardware& hardware = cluster.hardware;
    const Layout& layout = planner.layout();
    const BatchPlan& batch = planner.batch();
    const std::vector<Traffic> traffic = sum_traffic(runs);
    std::string text;
    const auto line = [&](const char* heading, const std::string& value) {
        text += fmt::format("{:<14}{}\n", heading, value);
    };
    line("model", fmt::format("{}, {}, {}", workload.spec.config.type, count_of(runs.parameters, "parameter"),
                              describe_arithmetic(workload.spec)));
    line("machine",
         fmt::format(
             "{} x {} on {}, each with {} for tensors{}", format_count(cluster.ranks), hardware.name,
             count_of(divide_up(cluster.ranks, cluster.ranks_per_host), "host"), format_bytes(planner.memory_bytes()),
             planner.nccl_bytes() > 0 ? fmt::format(", after {} for NCCL", format_bytes(planner.nccl_bytes())) : ""));
    if (cluster.ranks > 1) line("layout", describe(layout, workload.spec.config));
    line("step", fmt::format("{} with {}; each rank has {} micro-batch{} of --micro-tokens {}",
                             count_of(std::ssize(batch.samples), "sample"), count_of(batch.tokens, "token"),
                             batch.halves.size(), batch.halves.size() == 1 ? "" : "es", planner.micro_tokens()));
    if (batch.recompute != Recompute::none) line("recompute", name_of(batch.recompute));
    if (workload.spec.config.recommender)
        text += "\n" + describe_tables(*workload.spec.config.recommender, layout) + "\n";
    text += memory_table(runs, layout, planner.memory_bytes()) + traffic_table(traffic) + kernel_table(busiest(runs)) +
            "\n";

    const std::string problem = planner.problem(runs);
    line("fits", problem.empty() ? "yes" : fmt::format("no: {}. --auto looks for flags that do", problem));
    const auto speed = [&](const DryRuns& run) {
        return fmt::format("estimated at {}, or {} tokens/s", format_seconds(run.seconds()),
                           format_count(static_cast<int64_t>(static_cast<double>(batch.tokens) / run.seconds())));
    };
    line("step time", fmt::format("{}, with an MFU of {:.1f}% of {:.4g} TFLOP/s", speed(runs), 100 * runs.mfu(hardware),
                                  hardware.flops / 1e12));
    if (runs.host_bytes() > 0) {
        const HostTraffic& bus = busiest(runs).offload;
        line("offload", fmt::format("a rank needs {} of pinned host memory", format_bytes(runs.host_bytes())));
        line("PCIe", fmt::format("{} to the GPU and {} back, in an estimated {}, of which the kernels wait {}",
                                 format_bytes(bus.to_device.bytes), format_bytes(bus.to_host.bytes),
                                 format_seconds(std::max(bus.to_device.seconds, bus.to_host.seconds)),
                                 format_seconds(bus.stall)));
    }
    if (skewed) {
        line("routing", fmt::format("that is if balanced. Skewed {:g} times, it is {}, in the same memory",
                                    std::min<double>(settings.expert_skew, layout.ep), speed(*skewed)));
    } else if (workload.spec.config.decoder.experts) {
        line("routing", "balanced and skewed are alike: without --ep, each rank has all the experts");
    }
    if (layout.pipeline.stages > 1 || layout.any_placed())
        line("bubble", fmt::format("estimated at {:.1f}% of the decoder's time", 100 * bubble(runs, layout)));
    if (const std::optional<double> hidden = fsdp_hidden(runs))
        line("overlap", fmt::format("an estimated {:.0f}% of FSDP's traffic lies under computation", 100 * *hidden));
    if (cluster.ranks > cluster.ranks_per_host) line("across hosts", format_bytes(across_hosts(traffic)) + " a step");
    if (!runs.is_complete()) {
        line("calls", fmt::format("only {} ran, to save time, and the others are taken to be like those of their role. "
                                  "--every-rank proves that all pair up",
                                  count_of(std::ssize(runs.traces), "rank")));
    } else if (cluster.ranks > 1) {
        line("calls", fmt::format("those of all {} pair up, and cannot deadlock", count_of(cluster.ranks, "rank")));
    }
    return text;
}

std::string PlanReport::brief() const {
    const std::vector<Traffic> traffic = sum_traffic(runs);
    return fmt::format("{}{}\nit {}, sends {} across hosts, and is estimated at {} a step\n",
                       memory_table(runs, planner.layout(), planner.memory_bytes()), traffic_table(traffic),
                       planner.problem(runs).empty() ? "fits" : "does not fit", format_bytes(across_hosts(traffic)),
                       format_seconds(runs.seconds()));
}

std::string PlanReport::json() const {
    const Layout& layout = planner.layout();
    const BatchPlan& batch = planner.batch();
    const std::vector<Traffic> traffic = sum_traffic(runs);
    const std::string problem = planner.problem(runs);
    const std::optional<double> hidden = fsdp_hidden(runs);
    Json result{{"parameters", runs.parameters},
                {"fits", problem.empty()},
                {"problem", problem.empty() ? Json() : Json(problem)},
                {"device", cluster.hardware.name},
                {"memory_bytes", planner.memory_bytes()},
                {"nccl_bytes", planner.nccl_bytes()},
                {"tokens", batch.tokens},
                {"dtype", name_of(workload.spec.dtype)},
                {"fp8", workload.spec.tuning.fp8},
                {"recompute", name_of(batch.recompute)},
                {"micro_tokens", planner.micro_tokens()},
                {"micro_batches", batch.halves.size()},
                {"step_seconds", runs.seconds()},
                {"tokens_per_s", static_cast<double>(batch.tokens) / runs.seconds()},
                {"mfu", runs.mfu(cluster.hardware)},
                {"launches", launches(busiest(runs))},
                {"bubble", bubble(runs, layout)},
                {"fsdp_hidden", hidden ? Json(*hidden) : Json()},
                {"cross_host_bytes", across_hosts(traffic)},
                {"calls_proved", runs.is_complete()}};
    if (workload.spec.config.decoder.experts) {
        const DryRuns& run = skewed ? *skewed : runs;
        result["skewed"] = {
            {"step_seconds", run.seconds()}, {"peak_bytes", run.peak_bytes()}, {"fits", planner.problem(run).empty()}};
    }
    if (settings.search_layouts) result["layouts"] = Json::array();
    for (const Candidate& candidate : layouts) {
        if (!candidate.fits) continue;
        result["layouts"].push_back({{"flags", candidate.flags},
                                     {"step_seconds", candidate.seconds},
                                     {"mfu", candidate.mfu},
                                     {"peak_bytes", candidate.peak_bytes},
                                     {"host_bytes", candidate.host_bytes},
                                     {"changes_results", candidate.changes_results}});
    }
    if (const auto& recommender = workload.spec.config.recommender) {
        const ShardingPlan sharding(*recommender, layout.size_of(Tower::embedding));
        for (int table = 0; table < std::ssize(recommender->tables); table++) {
            Json ranks = Json::array();
            for (int member = 0; member < sharding.members(); member++) {
                if (sharding.has(table, member)) ranks.push_back(layout.rank_at(Tower::embedding, member));
            }
            result["tables"].push_back({{"name", recommender->tables[table].name},
                                        {"sharding", name_of(sharding.sharding(table))},
                                        {"ranks", ranks}});
        }
    }
    result["traffic"] = Json::array();
    for (const Traffic& kind : traffic) {
        result["traffic"].push_back({{"group", kind.group},
                                     {"op", name_of(kind.op)},
                                     {"members", kind.members},
                                     {"calls", kind.calls},
                                     {"bytes", kind.sent},
                                     {"cross_host_bytes", kind.across_hosts},
                                     {"seconds", kind.seconds},
                                     {"wait_seconds", kind.stall}});
    }
    for (const KernelTotal& kernel : busiest(runs).kernels) {
        result["kernels"].push_back({{"kernel", kernel.name},
                                     {"calls", kernel.calls},
                                     {"launches", kernel.launches},
                                     {"flops", kernel.flops},
                                     {"bytes", kernel.bytes},
                                     {"seconds", kernel.seconds}});
    }
    for (int rank = 0; rank < cluster.ranks; rank++) {
        const int entry = runs.entry_of[rank];
        const Footprint& footprint = runs.footprints[entry];
        const Trace& trace = runs.traces[entry];
        result["ranks"].push_back({{"rank", rank},
                                   {"role", layout.role_of(rank)},
                                   {"peak_bytes", footprint.peak},
                                   {"parameter_bytes", 4 * footprint.kept_elements},
                                   {"weight_bytes", footprint.weights},
                                   {"gradient_bytes", footprint.gradients},
                                   {"optimizer_bytes", footprint.optimizer},
                                   {"activation_bytes", footprint.activations},
                                   {"workspace_bytes", footprint.workspace},
                                   {"host_bytes", footprint.host},
                                   {"to_device_bytes", trace.offload.to_device.bytes},
                                   {"to_host_bytes", trace.offload.to_host.bytes},
                                   {"offload_wait_seconds", trace.offload.stall},
                                   {"launches", launches(trace)},
                                   {"compute_seconds", trace.work - trace.offload.stall},
                                   {"wait_seconds", runs.played[entry].end - trace.work}});
    }
    return json_line(result);
}

}  // namespace titanite
