#include "commands/train/resume.h"

#include <fmt/format.h>

#include <set>

#include "commands/flags/flags.h"
#include "commands/setup/choose_layout.h"
#include "core/checksum.h"
#include "core/log.h"
#include "model/io/folder.h"

namespace titanite {
namespace {

constexpr std::string_view checksum_mark = "crc32 ";

// Unlike a licence or a model card.
bool affects_training(const std::string& file) {
    constexpr std::array parts{"token", "vocab.", "merges.", "chat_template", "processor_config", "titanite."};
    return file == "config.json" || std::any_of(parts.begin(), parts.end(),
                                                [&](const char* part) { return file.find(part) != std::string::npos; });
}

const std::string data_line = "data files";

// From the rank that has the seen samples.
std::string from_reader(const SeenSamples& seen, const World& world, const std::function<std::string()>& read) {
    std::string mine;
    world.together([&] { mine = seen.is_here() ? read() : ""; });
    return std::ranges::max(world.all_gather(mine));
}

// So that the order and the spelling of the flags do not matter.
void spell_out_tuning(const Tuning& tuning, TuningSettings& settings) {
    settings.freeze.clear();
    for (const ModelPart part : all_parts) {
        if (tuning.frozen[static_cast<int>(part)]) settings.freeze.emplace_back(name_of(part));
    }
    if (!settings.has_lora()) return;
    const auto sum_up = [](const std::set<std::string>& names, const char* noun) {
        return fmt::format("{} {}, crc32 {}", names.size(), noun,
                           Checksum().add(fmt::to_string(fmt::join(names, ","))).text());
    };
    settings.lora_rank = tuning.usual.rank;
    settings.lora_alpha = tuning.usual.alpha;
    settings.lora_targets = {sum_up(tuning.adapted, "modules")};
    if (!tuning.unfrozen.empty()) settings.unfreeze = {sum_up(tuning.unfrozen, "tensors")};
}

const std::string rslora_line = "rsLoRA";
std::string size_line(const std::string& module) { return "rank and alpha of " + module; }

// What no flag can say.
void describe_adapter(const PeftAdapter& adapter, Manifest::Lines& lines) {
    lines["adapter weights"] = std::string(checksum_mark) + fingerprint({adapter.path()});
    if (adapter.tuning().rslora) lines[rslora_line] = "true";
    for (const auto& [module, size] : adapter.tuning().exceptions)
        lines[size_line(module)] = fmt::format("{} {}", size.rank, size.alpha);
}

// A flag that is unset or off has no line, and nor has a choice that must match and is at its default. So a flag can
// be added without shutting out older checkpoints.
void record_flags(Settings& settings, Manifest& run) {
    Settings untouched;
    const std::vector<Flag> usual = flags_of(untouched);
    const std::vector<Flag> flags = flags_of(settings);
    for (size_t i = 0; i < flags.size(); i++) {
        const Flag& flag = flags[i];
        const bool must_match = flag.on_resume == OnResume::must_match;
        const std::string value = fmt::to_string(fmt::join(flag.words(), ","));
        const bool is_usual_choice = flag.choice() != nullptr && flag.words() == usual[i].words();
        const bool is_off = value.empty() || (flag.is_switch() && value == "false") ||
                            (is_usual_choice && (must_match || value == "auto") && flag.name != "init");
        if (flag.name == "dpo-beta" && !settings.model.loss.takes_pairs()) continue;
        if (flag.on_resume != OnResume::ignored && !is_off)
            (must_match ? run.fixed : run.free)["--" + flag.name] = value;
    }
}

std::vector<std::string> list_changes(const Manifest::Lines& before, const Manifest::Lines& now) {
    Manifest::Lines all = before;
    all.insert(now.begin(), now.end());
    std::vector<std::string> changes;
    for (const auto& line : all) {
        const std::string& name = line.first;
        const auto value = [&](const Manifest::Lines& lines) {
            return lines.contains(name) ? lines.at(name) : "absent";
        };
        if (value(before) == value(now)) continue;
        const bool opaque = value(before).starts_with(checksum_mark) && value(now).starts_with(checksum_mark);
        changes.push_back(opaque ? name + ": the content differs"
                                 : fmt::format("{}: was {}, is {}", name, value(before), value(now)));
    }
    return changes;
}

void compare(Manifest resumed, Manifest run) {
    resumed.fixed.try_emplace("--optimizer", name_of(OptimizerKind::adamw));  // once it was the only one
    if (resumed.seen_samples.empty()) {                                       // then no part of the data may change
        run.fixed.erase("token shards");
        run.fixed.insert(run.free.extract(data_line));
    } else {
        for (Manifest* each : {&resumed, &run})
            each->fixed["samples that were trained on"] = std::string(checksum_mark) + each->seen_samples;
    }
    if (const auto changes = list_changes(resumed.fixed, run.fixed); !changes.empty()) {
        throw InputError(
            "--resume: {0} was saved with another model, data set, batch or optimizer:\n  {1}\nPut these back, or make "
            "a model of "
            "it with `titanite export --checkpoint {0} --out DIR` and start a new run from that",
            resumed.folder.string(), fmt::join(changes, "\n  "));
    }
    Manifest::Lines free = resumed.free;
    free.erase(recompute_line);  // it changes no result
    if (const auto changes = list_changes(free, run.free); !changes.empty())
        log::note(fmt::format("changed since the checkpoint:\n  {}", fmt::join(changes, "\n  ")));
}

}  // namespace

std::optional<DType> dtype_of(const Manifest& resumed) {
    const auto line = resumed.free.find("--dtype");
    if (line == resumed.free.end()) return std::nullopt;
    return line->second == name_of(DType::bf16) ? DType::bf16 : DType::fp32;
}

Recompute recompute_of(const Manifest& resumed) {
    const auto line = resumed.free.find(recompute_line);
    for (const Recompute recompute : recompute_choices({})) {
        if (line != resumed.free.end() && line->second == name_of(recompute)) return recompute;
    }
    return Recompute::none;
}

void read_lora_sizes(const Manifest& run, Tuning& tuning) {
    tuning.usual = {std::stoll(run.fixed.at("--lora-rank")), std::stod(run.fixed.at("--lora-alpha"))};
    tuning.rslora = run.fixed.contains(rslora_line);
    for (const std::string& module : tuning.adapted) {
        const auto line = run.fixed.find(size_line(module));
        if (line == run.fixed.end()) continue;
        tuning.exceptions[module] = {std::stoll(line->second), std::stod(line->second.substr(line->second.find(' ')))};
    }
}

LrSchedule resume_schedule(LrSchedule schedule, const ScheduleSettings& asked, const Manifest& resumed, int64_t samples,
                           int64_t batch_size) {
    // The default is a share of the steps, and would send a run that is made longer back into its warm-up.
    if (!asked.warmup_steps && resumed.free.contains("--warmup-steps"))
        schedule.warmup_steps = std::stoll(resumed.free.at("--warmup-steps"));
    const int64_t left =
        asked.steps ? *asked.steps - resumed.step : asked.epochs.value_or(1) * samples - resumed.data.place;
    if (left < 0) {
        throw InputError("--resume: {} is already past the end of this run; raise --{}", resumed.folder.string(),
                         asked.steps ? "steps" : "epochs");
    }
    // Where a short batch ended the run before it was made longer, there may be one step more.
    if (!asked.steps) schedule.steps = std::max(schedule.steps, resumed.step + divide_up(left, batch_size));
    return schedule;
}

Manifest describe_run(Settings settings, const ModelSource& source, const DataFeed& data, const SeenSamples& seen,
                      const World& world, const std::optional<Manifest>& resumed) {
    const std::string mark(checksum_mark);
    const std::string data_files = from_reader(seen, world, [&] { return fingerprint(data.dataset.paths()); });
    const std::string shards = from_reader(seen, world, [&] {
        const std::vector<fs::path> paths = data.dataset.shard_paths();
        return paths.empty() ? "" : fingerprint(paths, 256 << 20);
    });
    const std::string seen_before =
        resumed ? from_reader(seen, world, [&] { return seen.checksum(resumed->data); }) : "";
    if (world.rank() != 0) return {};
    Manifest run{.seen_samples = seen_before,
                 .fixed = {{"data samples", fmt::to_string(data.dataset.size())}},
                 .free = {{data_line, mark + data_files}},
                 .model_folder = fs::canonical(source.folder),
                 .expert_layout = source.spec.expert_layout};
    if (!shards.empty()) run.fixed["token shards"] = mark + shards;
    if (source.hf_weights) {
        run.types = source.hf_weights->types();
        run.fixed[weights_line] = mark + source.hf_weights->fingerprint();
    }
    for (const auto& [name, content] : read_model_files(source.folder)) {
        if (affects_training(name)) run.fixed["model file " + name.string()] = mark + Checksum().add(content).text();
    }
    if (source.adapter) describe_adapter(*source.adapter, run.fixed);
    spell_out_tuning(source.spec.tuning, settings.model.tuning);
    EncodingSettings& encoding = settings.model.encoding;
    encoding.nested_video_markers = source.encoder.options().video.nested_markers;
    if (!encoding.chat_template.empty())
        encoding.chat_template = mark + Checksum().add(*source.encoder.replaced_template()).text();
    for (std::string& root : settings.data.media_roots) root = fs::weakly_canonical(root);
    settings.batch.micro_tokens = data.micro_tokens();
    record_flags(settings, run);
    if (resumed) compare(*resumed, run);
    return run;
}

}  // namespace titanite
