// titanite microbench: each kernel at a model's shapes, checked and then timed.
#include <fmt/format.h>

#include <cstdio>
#include <map>
#include <set>

#include "commands/bench/kernel_cases.h"
#include "commands/bench/kernel_flags.h"
#include "commands/bench/ladders.h"
#include "commands/bench/measurement.h"
#include "commands/commands.h"
#include "commands/setup/machine.h"

namespace titanite {
namespace {

struct ModelShapes {
    std::string name;
    ModelConfig config;
};

std::vector<ModelShapes> read_models(const KernelSettings& settings) {
    std::vector<std::string> names{"qwen3-vl-2b", "qwen3-vl-8b", "qwen3-vl-30b-a3b", "qwen3.5-9b"};
    if (!settings.model.empty()) names = {settings.model};
    std::vector<ModelShapes> models;
    for (const std::string& name : names) models.push_back({name, shapes_of(name)});
    return models;
}

class Microbench {
public:
    Microbench(const KernelSettings& settings, const MachineSettings& machine, World& world)
        : settings_(settings),
          models_(read_models(settings)),
          machine_(machine, Layout{.fsdp = world.size()}, world),
          device_(*machine_.device) {
        const int64_t tokens = settings.tokens.value_or(is_large(device_) ? 8192 : 128);
        timed_ = {.tokens = tokens, .longest = 2048, .uneven_too = true, .fp8_too = has_fp8(device_), .muon_too = true};
        checked_ = {.tokens = std::min<int64_t>(tokens, 200),
                    .longest = 136,
                    .most_labels = 14,
                    .most_outputs = 1152,
                    .most_experts = 4,
                    .uneven_too = true,
                    .fp8_too = timed_.fp8_too,
                    .muon_too = true};
    }

    void run() {
        std::vector<bench::Case> all;
        for (const ModelShapes& model : models_) {
            for (bench::Case& one : cases_of(model, timed_)) all.push_back(std::move(one));
        }
        require_known_kernels(settings_, all);

        bandwidth_ = bench::measure_bandwidth(device_);
        for (const DType dtype : dtypes_to_try(settings_)) {
            flops_ = bench::measure_flops(device_, dtype);
            print_peaks(dtype);
            results_.clear();
            for (const ModelShapes& model : models_) run_model(model, dtype);
        }
        if (!failed_.empty()) throw RunError("these failed the check: {}", fmt::join(failed_, ", "));
    }

private:
    std::vector<bench::Case> cases_of(const ModelShapes& model, const KernelWorkload& workload) const {
        return cases_of_model(model.config, workload, attention_to_try(device_));
    }

    void run_model(const ModelShapes& model, DType dtype) {
        const std::vector<bench::Case> timed = cases_of(model, timed_);
        const std::vector<bench::Case> checked = cases_of(model, checked_);
        if (!settings_.json) {
            fmt::print("\n{}, {}\n{:<28}{:<17}{:<42}{:>11}{:>19}{:>9}\n", model.name, name_of(dtype), "kernel", "part",
                       "sizes", "time", "rate", "of peak");
        }
        for (size_t i = 0; i < timed.size(); i++) {
            if (!is_picked(settings_, timed[i]) || !timed[i].takes(dtype)) continue;
            const auto [known, is_new] = results_.try_emplace(timed[i].name() + " " + timed[i].sizes);
            bench::Measurement& result = known->second;
            if (is_new) result = bench::measure(device_, {checked[i]}, timed[i], dtype);
            if (result.failed()) failed_.insert(timed[i].name());
            fmt::print("{}", settings_.json ? to_json(model, timed[i], dtype, result) : to_text(timed[i], result));
            std::fflush(stdout);
        }
    }

    double share_of_peak(const bench::Timing& timing) const {
        return timing.rate() / (timing.is_matmul ? flops_ : bandwidth_);
    }

    void print_peaks(DType dtype) const {
        const std::string device = name_of(device_);
        if (settings_.json) {
            fmt::print("{}", json_line({{"device", device},
                                        {"dtype", name_of(dtype)},
                                        {"peak_gb_per_s", bandwidth_ / 1e9},
                                        {"peak_tflop_per_s", flops_ / 1e12}}));
        } else {
            fmt::print("\nMeasured peaks of {}: {:.4g} GB/s in a copy, {:.4g} TFLOP/s in a matmul of {}\n", device,
                       bandwidth_ / 1e9, flops_ / 1e12, name_of(dtype));
        }
    }

    std::string to_json(const ModelShapes& model, const bench::Case& timed, DType dtype,
                        const bench::Measurement& result) const {
        Json object{{"model", model.name},
                    {"dtype", name_of(dtype)},
                    {"kernel", timed.name()},
                    {"part", timed.treatment.part},
                    {"sizes", timed.sizes}};
        object.update(fields_of(result));
        if (result.timing) object["share_of_peak"] = share_of_peak(*result.timing);
        return json_line(object);
    }

    std::string to_text(const bench::Case& timed, const bench::Measurement& result) const {
        return fmt::format("{:<28}{:<17}{:<42}{}{}\n", timed.name(), timed.treatment.part, timed.sizes,
                           columns_of(result),
                           result.timing ? fmt::format("{:>8.0f}%", 100 * share_of_peak(*result.timing)) : "");
    }

    const KernelSettings& settings_;
    std::vector<ModelShapes> models_;
    Machine machine_;
    Device& device_;
    KernelWorkload timed_{};
    KernelWorkload checked_{};
    double bandwidth_ = 0;
    double flops_ = 0;
    std::map<std::string, bench::Measurement> results_;  // models have some shapes in common
    std::set<std::string> failed_;
};

}  // namespace

void run_microbench(const KernelSettings& settings, const MachineSettings& machine, World& world) {
    if (world.size() > 1) throw InputError("microbench times one device; run it without mpirun");
    if (!settings.ladder.empty()) return run_ladders(settings, machine, world);
    Microbench(settings, machine, world).run();
}

}  // namespace titanite
