#include "commands/bench/ladders.h"

#include <fmt/format.h>

#include <cstdio>
#include <map>
#include <set>

#include "commands/bench/kernel_cases.h"
#include "commands/bench/kernel_flags.h"
#include "commands/bench/measurement.h"
#include "commands/setup/machine.h"
#include "kernels/bench/ladder.h"

namespace titanite {
namespace {

std::vector<bench::Ladder> chosen_ladders(const KernelSettings& settings, const DecoderConfig& config,
                                          const Device& device) {
    // Enough to outgrow the caches, and few enough for the first rung to end in seconds.
    const auto tokens = [&](int64_t on_cpu) {
        return settings.tokens.value_or(device.gpu() == nullptr ? on_cpu : is_large(device) ? 8192 : 128);
    };
    auto rmsnorm = bench::rmsnorm_cpu_rungs();
    auto attention = bench::attention_cpu_rungs();
    auto delta = bench::delta_rule_cpu_rungs();
    bench::Rungs<GroupedMatmul> experts, tilings;
    if constexpr (built_with_cuda) {
        if (device.gpu() != nullptr) {
            rmsnorm = bench::rmsnorm_cuda_rungs();
            attention = bench::attention_cuda_rungs();
            delta = bench::delta_rule_cuda_rungs();
            experts = bench::experts_sm90_rungs();
            tilings = bench::experts_tilings();
        }
    }

    std::vector<bench::Ladder> ladders;
    const auto wants = [&](const char* name) { return settings.ladder == name || settings.ladder == "all"; };
    if (wants("rmsnorm")) ladders.push_back(bench::rmsnorm_ladder(rmsnorm, tokens(8192), config.width));
    if (settings.ladder == "attention" || (wants("attention") && config.head_size <= bench::widest_head)) {
        const bench::Heads heads{config.heads, config.key_heads, config.head_size};
        ladders.push_back(bench::attention_ladder(attention, tokens(1024), heads, attention_to_try(device)));
    }
    const DecoderConfig hybrid = settings.model.empty() ? shapes_of("qwen3.5-2b").decoder : config;
    if (const auto& heads = hybrid.delta_net; heads && wants("delta")) {
        ladders.push_back(bench::delta_rule_ladder(
            delta, tokens(1024), {heads->key_heads, heads->value_heads, heads->key_size, heads->value_size}));
    } else if (settings.ladder == "delta") {
        throw InputError("--ladder delta needs a model that has a delta net, such as qwen3.5-2b");
    }
    const DecoderConfig sparse = settings.model.empty() ? shapes_of("qwen3-vl-30b-a3b").decoder : config;
    if (sparse.experts && std::ranges::count(dtypes_to_try(settings), DType::bf16) > 0) {
        const ExpertsConfig& layer = *sparse.experts;
        const bench::ExpertsSizes sizes{layer.count, divide_up(tokens(1) * layer.per_token, layer.count), sparse.width,
                                        2 * layer.width};
        if (wants("experts") && !experts.empty())
            ladders.push_back(bench::experts_ladder("experts", experts, sizes, "y"));
        for (const char* result : {"y", "dx", "dw"}) {
            if (settings.ladder == "tilings" && !tilings.empty())
                ladders.push_back(bench::experts_ladder("tilings", tilings, sizes, result));
        }
    }
    if (ladders.empty()) {
        throw InputError("--ladder {} needs bf16, a model that has experts, and {}", settings.ladder,
                         settings.ladder == "experts" ? "an sm_90 GPU with a build for it" : "a GPU");
    }

    std::vector<std::string> names;
    for (const bench::Ladder& ladder : ladders) {
        for (const bench::RungCases& rung : ladder.rungs) names.push_back(rung.name);
    }
    require_known_kernels(settings, {}, names);
    return ladders;
}

// Prints a line for each rung, and adds the wrong ones to `failed`.
void climb(const KernelSettings& settings, Device& device, const bench::Ladder& ladder, DType dtype,
           std::set<std::string>& failed) {
    if (!settings.json) {
        fmt::print("\n{} on {}, {}: {}\n{:<18}{:>11}{:>19}{:>10}  {}\n", ladder.name, name_of(device), name_of(dtype),
                   ladder.rungs[0].timed.sizes, "rung", "time", "rate", "speed-up", "idea");
    }
    double first_seconds = 0;
    std::map<double, std::string> by_seconds;
    for (const bench::RungCases& rung : ladder.rungs) {
        if (!is_picked(settings, rung.name) || !rung.timed.takes(dtype)) continue;
        const bench::Measurement result = bench::measure(device, rung.checked, rung.timed, dtype);
        if (result.failed()) failed.insert(ladder.name + " " + rung.name);

        Json object{{"ladder", ladder.name}, {"device", name_of(device)}, {"dtype", name_of(dtype)},
                    {"rung", rung.name},     {"idea", rung.idea},         {"sizes", rung.timed.sizes}};
        object.update(fields_of(result));
        std::string text = fmt::format("{:<18}{}", rung.name, columns_of(result));
        if (result.timing) {
            if (first_seconds == 0) first_seconds = result.timing->seconds;
            const double speed_up = first_seconds / result.timing->seconds;
            by_seconds.emplace(result.timing->seconds, rung.name);
            object["speed_up"] = speed_up;
            text += fmt::format("{:>9.1f}x  {}", speed_up, rung.idea);
        }
        fmt::print("{}", settings.json ? json_line(object) : text + "\n");
        std::fflush(stdout);
    }
    if (ladder.name == "tilings" && !settings.json && !by_seconds.empty())
        fmt::print("the fastest is {}\n", by_seconds.begin()->second);
}

}  // namespace

void run_ladders(const KernelSettings& settings, const MachineSettings& machine_settings, World& world) {
    const ModelConfig config = shapes_of(settings.model.empty() ? "qwen3-vl-2b" : settings.model);
    const Machine machine(machine_settings, Layout{.fsdp = world.size()}, world);
    std::set<std::string> failed;
    for (const bench::Ladder& ladder : chosen_ladders(settings, config.decoder, *machine.device)) {
        for (const DType dtype : dtypes_to_try(settings)) {
            if (dtype == DType::bf16 || !ladder.bf16_only) climb(settings, *machine.device, ladder, dtype, failed);
        }
    }
    if (!failed.empty()) throw RunError("these rungs failed the check: {}", fmt::join(failed, ", "));
}

}  // namespace titanite
