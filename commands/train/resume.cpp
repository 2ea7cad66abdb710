#include "commands/train/resume.h"

#include <fmt/format.h>

#include <set>

#include "commands/flags/flags.h"
#include "commands/setup/choose_layout.h"
#include "commands/setup/training_defaults.h"
#include "core/checksum.h"
#include "core/log.h"
#include "model/io/folder.h"

namespace titanite {
namespace {

// A resume must find these unchanged, since they decide what the weights and the place in the data mean. A flag that is
// unset or off is not recorded, so one can be added here without shutting out older checkpoints.
const std::set<std::string> fixed_flags{"batch-size", "chat-format",   "eval-split",   "freeze",       "init",
                                        "lora-alpha", "lora-rank",     "lora-targets", "no-shuffle",   "seed",
                                        "seq-len",    "chat-template", "columns",      "data-weights", "template-var",
                                        "train-on",   "quantize",      "unfreeze"};

// These change the steps to come, which the user may well intend.
const std::set<std::string> free_flags{"adam-eps",
                                       "beta1",
                                       "beta2",
                                       "decay-steps",
                                       "dtype",
                                       "epochs",
                                       "fp8",
                                       "grad-clip",
                                       "lr",
                                       "lr-scale",
                                       "lr-schedule",
                                       "max-pixels",
                                       "max-tokens",
                                       "micro-tokens",
                                       "min-lr",
                                       "min-pixels",
                                       "moe-balance-loss",
                                       "save-dtype",
                                       "steps",
                                       "video-fps",
                                       "video-markers",
                                       "video-max-frames",
                                       "video-max-pixels",
                                       "warmup-steps",
                                       "weight-decay"};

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
void spell_out_tuning(const Tuning& tuning, Options& options) {
    options.freeze.clear();
    for (const ModelPart part : all_parts) {
        if (tuning.frozen[static_cast<int>(part)]) options.freeze.emplace_back(name_of(part));
    }
    if (tuning.quantize == Quantize::none) options.quantize.clear();
    if (!options.has_lora()) return;
    const auto sum_up = [](const std::set<std::string>& names, const char* noun) {
        return fmt::format("{} {}, crc32 {}", names.size(), noun,
                           Checksum().add(fmt::to_string(fmt::join(names, ","))).text());
    };
    options.lora_rank = tuning.usual.rank;
    options.lora_alpha = tuning.usual.alpha;
    options.lora_targets = {sum_up(tuning.adapted, "modules")};
    if (!tuning.unfrozen.empty()) options.unfreeze = {sum_up(tuning.unfrozen, "tensors")};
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
    if (resumed.seen_samples.empty()) {  // then no part of the data may change
        run.fixed.erase("token shards");
        run.fixed.insert(run.free.extract(data_line));
    } else {
        for (Manifest* each : {&resumed, &run})
            each->fixed["samples that were trained on"] = std::string(checksum_mark) + each->seen_samples;
    }
    if (const auto changes = list_changes(resumed.fixed, run.fixed); !changes.empty()) {
        throw InputError(
            "--resume: {0} was saved with another model, data set or batch:\n  {1}\nPut these back, or make a model of "
            "it with `titanite export --checkpoint {0} --out DIR` and start a new run from that",
            resumed.folder.string(), fmt::join(changes, "\n  "));
    }
    Manifest::Lines free = resumed.free;
    free.erase(recompute_line);  // it changes no result
    if (const auto changes = list_changes(free, run.free); !changes.empty())
        log::note(fmt::format("changed since the checkpoint:\n  {}", fmt::join(changes, "\n  ")));
}

}  // namespace

Options keeping_dtype(Options options, const std::optional<Manifest>& resumed) {
    if (resumed && options.dtype == "auto" && resumed->free.contains("--dtype"))
        options.dtype = resumed->free.at("--dtype") == "bf16" ? "bf16" : "fp32";
    return options;
}

Recompute recompute_of(const Manifest& resumed) {
    const auto line = resumed.free.find(recompute_line);
    return line != resumed.free.end() ? recompute_choices(line->second)[0] : Recompute::none;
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

LrSchedule choose_schedule(Options& options, const ModelSource& source, int64_t samples,
                           const std::optional<Manifest>& resumed) {
    // The default is a share of the steps, and would send a run that is made longer back into its warm-up.
    if (resumed && !options.warmup_steps && resumed->free.contains("--warmup-steps"))
        options.warmup_steps = std::stoll(resumed->free.at("--warmup-steps"));
    LrSchedule schedule = apply_training_defaults(options, source.spec.config.decoder.width, samples);
    if (!resumed) return schedule;
    const int64_t left =
        options.steps ? *options.steps - resumed->step : *options.epochs * samples - resumed->data.place;
    if (left < 0) {
        throw InputError("--resume: {} is already past the end of this run; raise --{}", resumed->folder.string(),
                         options.steps ? "steps" : "epochs");
    }
    // Where a short batch ended the run before it was made longer, there may be one step more.
    if (options.epochs) schedule.steps = std::max(schedule.steps, resumed->step + divide_up(left, options.batch_size));
    return schedule;
}

Manifest describe_run(Options options, const ModelSource& source, const DataFeed& data, const SeenSamples& seen,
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
    if (source.checkpoint) {
        run.types = source.checkpoint->types();
        run.fixed[weights_line] = mark + source.checkpoint->fingerprint();
    }
    for (const auto& [name, content] : read_model_files(source.folder)) {
        if (affects_training(name)) run.fixed["model file " + name.string()] = mark + Checksum().add(content).text();
    }
    if (source.adapter) describe_adapter(*source.adapter, run.fixed);
    spell_out_tuning(source.spec.tuning, options);
    options.video_markers = source.encoder.options().video.nested_markers ? "nested" : "flat";
    if (options.save_dtype == "auto") options.save_dtype.clear();
    if (options.train_on == "answers") options.train_on.clear();
    if (!options.chat_template.empty())
        options.chat_template = mark + Checksum().add(*source.encoder.replaced_template()).text();
    options.micro_tokens = data.micro_tokens();
    for (const Flag& flag : flags_of(options)) {
        const std::string value = fmt::to_string(fmt::join(flag.words(), ","));
        if (value.empty() || (flag.is_switch() && value == "false")) continue;
        if (fixed_flags.contains(flag.name)) run.fixed["--" + flag.name] = value;
        if (free_flags.contains(flag.name)) run.free["--" + flag.name] = value;
    }
    if (resumed) compare(*resumed, run);
    return run;
}

}  // namespace titanite
