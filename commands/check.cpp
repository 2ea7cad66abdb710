// titanite check: every kernel on this rank's device against its reference, and then the collectives.
#include "commands/check.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <set>

#include "commands/bench/kernel_cases.h"
#include "commands/bench/kernel_flags.h"
#include "commands/commands.h"
#include "commands/setup/machine.h"
#include "commands/setup/placement.h"
#include "core/json.h"
#include "core/log.h"
#include "core/text.h"
#include "kernels/bench/compare.h"
#include "kernels/bench/sizes.h"
#include "kernels/cudnn_layout.h"
#include "parallel/comm/check.h"
#include "parallel/connections.h"

namespace titanite {
namespace {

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

// The first that any rank had. It travels by the host, since the device and its link are what is in doubt.
std::string shared_problem(const World& world, const std::string& mine) {
    const std::vector<std::string> all = world.all_gather(mine);
    for (int rank = 0; rank < world.size(); rank++) {
        if (!all[rank].empty()) return world.size() == 1 ? all[rank] : fmt::format("on rank {}, {}", rank, all[rank]);
    }
    return "";
}

bool wants_large_cases(const KernelSettings& settings, const World& world, const Device& device) {
    const std::vector<int> large = world.all_gather_values<int>(is_large(device));
    return settings.large_sizes.value_or(std::ranges::count(large, 0) == 0);
}

// A short check tries only the messages that training would send.
std::vector<CollectiveVerdict> check_every_group(Mesh& mesh, bool in_full) {
    std::vector<CollectiveVerdict> verdicts;
    if (mesh.all().size() == 1) check_collectives(verdicts, mesh.all(), {}, !in_full);
    for (const auto& [group, on_host] : connections_of(mesh, in_full)) {
        std::set<int> peers(on_host.begin(), on_host.end());
        const int size = group->size();
        if (in_full) peers.insert({(group->index() + 1) % size, (group->index() + size - 1) % size});  // on any host
        check_collectives(verdicts, *group, {peers.begin(), peers.end()}, !in_full || group != &mesh.all());
    }
    return verdicts;
}

// One kernel's or collective's result.
struct Line {
    std::string name;
    int64_t cases = 0;
    int64_t skipped = 0;
    std::vector<std::pair<DType, double>> worst;
    std::string problem;
};

class Check {
public:
    Check(const KernelSettings& settings, const MachineSettings& machine, World& world)
        : settings_(settings),
          world_(world),
          machine_(machine, layout_to_check(world.size(), host_names(world)), world),
          comparer_(*machine_.device) {}

    void run() {
        const Device& device = *machine_.device;
        bench::Cases cases;
        const bench::Implementations attention = common_attention();
        add_awkward_cases(cases, attention);
        if (wants_large_cases(settings_, world_, device)) add_large_cases(cases, attention);
        require_known_kernels(settings_, cases.list, collective_names());
        if (std::ranges::min(world_.all_gather_values<int>(has_fp8(device))) == 0) {
            std::erase_if(cases.list, [](const bench::Case& chosen) { return chosen.is_fp8(); });
            log::note("this GPU has no FP8, so the kernels of --fp8 are left out");
        }
        log::note(device.gpu() != nullptr
                      ? "the reference is the CPU in fp32; figures are the worst error as a share of its tolerance"
                      : "the reference is these same kernels in fp32, on one thread and dense tensors, so this tries "
                        "bf16, views and threads but not the formulas; figures are the worst error as a share of its "
                        "tolerance");

        std::vector<std::string> done;
        for (const bench::Case& first : cases.list) {
            if (!is_picked(settings_, first) || std::count(done.begin(), done.end(), first.name()) > 0) continue;
            done.push_back(first.name());
            report(check_kernel(first.name(), cases.list));
        }
        check_groups();
        if (!failed_.empty()) throw RunError("these failed the check: {}", fmt::join(failed_, ", "));
        if (cases_ == 0) throw InputError("no case could run with these flags");
        log::note(fmt::format("{} passed", count_of(cases_, "case")));
    }

private:
    // Ranks report together, so they must have the same list even if their GPUs differ.
    bench::Implementations common_attention() const {
        bench::Implementations mine = attention_to_try(*machine_.device);
        const std::vector<size_t> counts = world_.all_gather_values(mine.size());
        mine.resize(*std::min_element(counts.begin(), counts.end()));
        return mine;
    }

    Line check_kernel(const std::string& name, const std::vector<bench::Case>& cases) {
        Line line{name};
        for (const DType dtype : dtypes_to_try(settings_)) {
            bench::Verdict verdict;
            bool tried = false;
            for (const bench::Case& chosen : cases) {
                if (chosen.name() != name || !chosen.takes(dtype)) continue;
                const bench::Verdict found = comparer_.compare(chosen, dtype, true);
                verdict.add(found);
                tried = tried || found.skipped.empty();
                if (found.skipped.empty()) {
                    line.cases++;
                } else if (line.skipped++ == 0) {
                    log::warning(
                        fmt::format("skipping {} ({}; {}): {}", name, chosen.sizes, name_of(dtype), found.skipped));
                }
            }
            const std::vector<double> all = world_.all_gather_values(verdict.worst);
            if (tried) line.worst.emplace_back(dtype, *std::max_element(all.begin(), all.end()));
            if (line.problem.empty()) line.problem = verdict.problem;
        }
        return line;
    }

    // Several ranks are started for the collectives' sake, so --kernel does not leave them out.
    void check_groups() {
        if (world_.size() == 1) {
            const std::vector<std::string> names = collective_names();
            const auto picked = [&](const std::string& name) { return is_picked(settings_, name); };
            if (std::none_of(names.begin(), names.end(), picked)) return;
            log::note("on one rank the collectives send nothing; try them under mpirun");
        }
        for (const CollectiveVerdict& verdict : check_every_group(machine_.mesh, true)) {
            if (verdict.cases > 0 || world_.size() > 1)  // a lone rank has nobody to send to
                report({.name = verdict.name, .cases = verdict.cases, .problem = verdict.problem});
        }
    }

    void report(Line line) {
        line.problem = shared_problem(world_, line.problem);
        if (!line.problem.empty()) failed_.push_back(line.name);
        cases_ += line.cases;
        if (world_.rank() != 0) return;
        fmt::print("{}", settings_.json ? to_json(line) : to_text(line));
        std::fflush(stdout);  // a kernel that faults may end the process
    }

    static const char* status_of(const Line& line) {
        return !line.problem.empty() ? "failed" : line.cases > 0 ? "ok" : "skipped";
    }

    static std::string to_json(const Line& line) {
        Json worst = Json::object();
        for (const auto& [dtype, share] : line.worst) worst[name_of(dtype)] = share;
        Json object{{"kernel", line.name},
                    {"status", status_of(line)},
                    {"cases", line.cases},
                    {"skipped", line.skipped},
                    {"worst", worst}};
        if (!line.problem.empty()) object["problem"] = line.problem;
        return json_line(object);
    }

    static std::string to_text(const Line& line) {
        std::string worst;
        for (const auto& [dtype, share] : line.worst) worst += fmt::format("  {} {:.2f}", name_of(dtype), share);
        return fmt::format("{:<28}{:>4} cases{:>22}  {}{}{}\n", line.name, line.cases, worst, status_of(line),
                           line.skipped > 0 ? fmt::format(" ({} skipped)", line.skipped) : "",
                           line.problem.empty() ? "" : ": " + line.problem);
    }

    const KernelSettings& settings_;
    World& world_;
    Machine machine_;
    bench::Comparer comparer_;
    std::vector<std::string> failed_;
    int64_t cases_ = 0;
};

// Of the first kernel that is wrong; empty if none is.
std::string find_wrong_kernel(Device& device, const ModelSpec& spec) {
    const int64_t tokens = is_large(device) ? 150 : 19;  // where there is time for it, more than one tile
    const KernelWorkload little{.tokens = tokens,
                                .longest = tokens - 5,
                                .most_labels = 7,
                                .most_inputs = 256,
                                .most_outputs = 256,
                                .most_experts = 8,
                                .far_scores_too = true,
                                .fp8_too = spec.tuning.fp8,
                                .muon_too = spec.tuning.optimizer == OptimizerKind::muon};
    bench::Comparer comparer(device);
    GpuSettings& settings = device.gpu()->settings;
    const bool too_wide =
        spec.config.decoder.head_size > largest_cudnn_backward_head(device.gpu()->facts().architecture);
    for (bench::Case& chosen : cases_of_model(spec.config, little, attention_to_try(device))) {
        const bool is_cudnn = chosen.treatment.attention == AttentionKernels::cudnn;
        if (!chosen.takes(spec.dtype) || (is_cudnn && settings.attention == AttentionKernels::native)) continue;
        if (is_cudnn && (settings.deterministic || too_wide) && settings.attention == AttentionKernels::automatic &&
            chosen.kernel == "attention_backward")
            chosen.treatment.attention.reset();  // as training will choose
        chosen.treatment.layouts = {bench::Layout::padded};
        const bench::Verdict verdict = comparer.compare(chosen, spec.dtype, false);
        if (!verdict.skipped.empty())
            log::warning(fmt::format("{} is not checked: {}", chosen.name(), verdict.skipped));
        if (verdict.problem.empty()) continue;
        std::string problem = fmt::format("the kernel {} is wrong: {}", chosen.name(), verdict.problem);
        if (!is_cudnn) return problem;
        if (settings.attention == AttentionKernels::cudnn) return problem + ". Try --attention native";
        log::warning(fmt::format("attention falls back from cuDNN to titanite's own kernels, since {}", problem));
        settings.attention = AttentionKernels::native;
    }
    return "";
}

}  // namespace

void check_quickly(const World& world, Mesh& mesh, const ModelSpec& spec) {
    const auto stop_at = [&](const std::string& mine) {
        if (const std::string problem = shared_problem(world, mine); !problem.empty())
            throw RunError(
                "{}. Training here would go wrong; `titanite check` says more, and --no-check goes on regardless",
                problem);
    };
    stop_at(find_wrong_kernel(mesh.device(), spec));
    for (const CollectiveVerdict& verdict : check_every_group(mesh, false))
        stop_at(verdict.problem.empty() ? ""
                                        : fmt::format("the collective {} is wrong: {}", verdict.name, verdict.problem));
}

void run_check(const KernelSettings& settings, const MachineSettings& machine, World& world) {
    Check(settings, machine, world).run();
}

}  // namespace titanite
