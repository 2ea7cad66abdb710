#include "commands/setup/choose_tuning.h"

#include <fmt/format.h>

#include <charconv>
#include <map>
#include <sstream>

#include "core/log.h"
#include "core/text.h"
#include "model/io/slices.h"

namespace titanite {
namespace {

using Names = std::vector<std::string>;

// "a,b c" is a, b and c.
Names split_at_commas(const Names& words) {
    Names items;
    for (std::string word : words) {
        std::replace(word.begin(), word.end(), ',', ' ');
        std::istringstream stream(word);
        for (std::string item; stream >> item;) items.push_back(item);
    }
    return items;
}

// Only an adapter that has them already gives the routers any.
bool can_be_adapted(const TensorSlice& tensor) {
    return is_linear(tensor) && part_of(tensor.name) != ModelPart::router;
}

class Chooser {
public:
    explicit Chooser(const ModelSpec& spec) : tied_(spec.config.decoder.tied), tensors_(all_tensors(spec)) {
        for (const TensorSlice& tensor : tensors_) parts_.insert(part_of(tensor.name));
        if (tied_) parts_.insert(ModelPart::head);
    }

    void freeze(const std::string& name) {
        for (const ModelPart part : parts_called(name, "--freeze")) tuning.frozen[static_cast<int>(part)] = true;
    }

    void scale(const std::string& setting) {
        const size_t mark = setting.find('=');
        double factor = -1;
        const char* end = setting.data() + setting.size();
        if (mark == setting.npos || std::from_chars(setting.data() + mark + 1, end, factor).ptr != end ||
            !(factor >= 0 && factor <= 1e6))
            throw InputError("--lr-scale {:.80}: write PART=X, with X from 0 to 1e6, as in vision=0.1", setting);
        for (const ModelPart part : parts_called(setting.substr(0, mark), "--lr-scale")) {
            if (scaled_.emplace(part, factor).first->second != factor) {
                throw InputError("--lr-scale gives {} two rates{}", name_of(part),
                                 is_tied(part) ? ": this model's embedding and head are one tensor" : "");
            }
            tuning.lr_scales[static_cast<int>(part)] = factor;
        }
    }

    void unfreeze(const std::string& name) {
        for (const ModelPart part : parts_called(name, "--unfreeze")) {
            if (tuning.frozen[static_cast<int>(part)])
                throw InputError("--freeze and --unfreeze both name {}", name_of(part));
            unfrozen_.insert(part);
            for (const TensorSlice& tensor : tensors_) {
                if (part_of(tensor.name) == part) tuning.unfrozen.insert(whole_tensor_of(tensor.name));
            }
        }
    }

    // As in PEFT, a target is the end of a module's name, or all-linear. It may also be a glob, or a part. The experts
    // are many, and are taken only by a target that speaks of them.
    void adapt(const std::string& target) {
        bool found = false;
        for (const TensorSlice& tensor : tensors_) {
            const ModelPart part = part_of(tensor.name);
            const std::string module = lora_module_of(tensor.name);
            const auto is_named = [&](const std::string& name) {
                return name_matches(target, name) || name_matches("*." + target, name);
            };
            const bool matches =
                stack_of(module).empty()
                    ? target == name_of(part) || (target == "all-linear" && part != ModelPart::head) || is_named(module)
                    : target.find("experts") != target.npos && (is_named(module) || is_named(module_of(module)));
            if (!matches || !can_be_adapted(tensor)) continue;
            found = true;
            if (!tuning.frozen[static_cast<int>(part)] && !unfrozen_.contains(part)) tuning.adapted.insert(module);
        }
        if (found) return;
        const bool wants_tied = tied_ && (target == "head" || target == "lm_head");
        throw InputError("--lora-targets {:.80} matches no module that can have an adapter{}. This model has:\n{}",
                         target, wants_tied ? ", since the head is tied to the embedding" : "", list_modules());
    }

    // The flags may repeat what the adapter says, so that a run's own command can go on from its result.
    void take_over(const Tuning& given, const TuningSettings& settings) {
        const auto agree = [&](const char* flag, bool agrees, const std::string& what) {
            if (!agrees) throw InputError("{} disagrees with --adapter {}, which {}", flag, settings.adapter, what);
        };
        agree("--lora-rank", settings.lora_rank.value_or(given.usual.rank) == given.usual.rank,
              fmt::format("has rank {}", given.usual.rank));
        agree("--lora-alpha", settings.lora_alpha.value_or(given.usual.alpha) == given.usual.alpha,
              fmt::format("has alpha {}", given.usual.alpha));
        agree("--lora-targets", settings.lora_targets.empty() || tuning.adapted == given.adapted,
              "adapts other modules");
        for (const std::string& module : given.adapted) {
            const ModelPart part = part_of(lora_a(module));
            agree("--freeze", !tuning.frozen[static_cast<int>(part)], "adapts " + module);
            agree("--unfreeze", !unfrozen_.contains(part), "adapts " + module);
        }
        for (const std::string& tensor : given.unfrozen)
            agree("--freeze", !tuning.frozen[static_cast<int>(part_of(tensor))], "trains " + tensor);
        const Tuning flags = std::exchange(tuning, given);
        tuning.frozen = flags.frozen;
        tuning.lr_scales = flags.lr_scales;
        tuning.unfrozen.insert(flags.unfrozen.begin(), flags.unfrozen.end());
    }

    void check_something_learns(bool with_lora) const {
        const auto learns = [&](const TensorSlice& tensor) { return tuning.trains(tensor.name); };
        if (with_lora ? !tuning.adapted.empty() : std::any_of(tensors_.begin(), tensors_.end(), learns)) return;
        if (!unfrozen_.empty())
            throw InputError(
                "--unfreeze leaves LoRA nothing to adapt: a part that is trained in full gets no adapters");
        throw InputError("--freeze leaves nothing to train{}. This model's parts are {}",
                         with_lora ? ": a frozen part gets no adapters" : "", list_parts());
    }

    void warn_of_idle_rates() const {
        for (const auto& [part, factor] : scaled_) {
            const auto learns = [&, part = part](const TensorSlice& tensor) {
                return part_of(tensor.name) == part &&
                       (tuning.trains(tensor.name) || tuning.adapted.contains(lora_module_of(tensor.name)));
            };
            if (!(tied_ && part == ModelPart::head) && std::none_of(tensors_.begin(), tensors_.end(), learns))
                log::warning(
                    fmt::format("--lr-scale {}={} does nothing: none of that part is trained", name_of(part), factor));
        }
    }

    Tuning tuning;

private:
    bool is_tied(ModelPart part) const { return tied_ && (part == ModelPart::embedding || part == ModelPart::head); }

    std::vector<ModelPart> parts_called(const std::string& name, const char* flag) const {
        for (const ModelPart part : parts_) {
            if (name == name_of(part))
                return is_tied(part) ? std::vector{ModelPart::embedding, ModelPart::head} : std::vector{part};
        }
        throw InputError("{} {:.80}: this model has no such part. Its parts are {}", flag, name, list_parts());
    }

    std::string list_parts() const {
        Names names;
        for (const ModelPart part : parts_) names.emplace_back(name_of(part));
        return fmt::format("{}{}", fmt::join(names, ", "), tied_ ? "; the embedding and the head are one tensor" : "");
    }

    std::string list_modules() const {
        std::map<ModelPart, std::set<std::string>> endings;
        for (const TensorSlice& tensor : tensors_) {
            const std::string module = module_of(tensor.name);
            const std::string ending = stack_of(tensor.name).empty() ? module.substr(module.rfind('.') + 1) : "experts";
            if (can_be_adapted(tensor)) endings[part_of(tensor.name)].insert(ending);
        }
        Names lines;
        for (const auto& [part, names] : endings)
            lines.push_back(fmt::format("  {}: {}", name_of(part), fmt::join(names, ", ")));
        return fmt::to_string(fmt::join(lines, "\n"));
    }

    bool tied_;
    std::vector<TensorSlice> tensors_;
    std::set<ModelPart> parts_;
    std::set<ModelPart> unfrozen_;
    std::map<ModelPart, double> scaled_;
};

Tuning choose_what_learns(const TuningSettings& settings, ModelSpec spec, const PeftAdapter* adapter) {
    if (!settings.has_lora() && (settings.lora_alpha || !settings.lora_targets.empty()))
        throw InputError("--lora-{} needs --lora-rank", settings.lora_alpha ? "alpha" : "targets");
    if (!settings.has_lora() && !settings.unfreeze.empty())
        throw InputError(
            "--unfreeze needs --lora-rank or --adapter; without LoRA, all is trained but what --freeze names");
    if (settings.freeze.empty() && settings.lr_scale.empty() && !settings.has_lora()) return {};

    if (adapter != nullptr && adapter->tuning().unties) spec.config.decoder.tied = false;
    Chooser chooser(spec);
    for (const std::string& name : split_at_commas(settings.freeze)) chooser.freeze(name);
    for (const std::string& name : split_at_commas(settings.unfreeze)) chooser.unfreeze(name);
    for (const std::string& setting : split_at_commas(settings.lr_scale)) chooser.scale(setting);
    for (const std::string& target : split_at_commas(settings.lora_targets)) chooser.adapt(target);
    if (adapter != nullptr) {
        chooser.take_over(adapter->tuning(), settings);
    } else if (settings.lora_rank) {
        chooser.tuning.usual = {*settings.lora_rank,
                                settings.lora_alpha.value_or(2.0 * static_cast<double>(*settings.lora_rank))};
        if (split_at_commas(settings.lora_targets).empty()) chooser.adapt("decoder");
    }
    chooser.check_something_learns(settings.has_lora());
    chooser.warn_of_idle_rates();
    return chooser.tuning;
}

}  // namespace

Tuning choose_tuning(const ModelSettings& model, const ModelSpec& spec, const PeftAdapter* adapter) {
    ModelSpec tuned = spec;
    Tuning& tuning = tuned.tuning = choose_what_learns(model.tuning, spec, adapter);
    if (model.from_scratch && tuning.unties)
        throw InputError("--adapter {} changes a tied head, which needs the model's weights, not --init scratch",
                         model.tuning.adapter);
    if (model.from_scratch && model.tuning.lora_rank)
        log::warning("with --init scratch, LoRA adapts random weights; its adapter fits no published model");
    if (adapter != nullptr && adapter->dropout() > 0 && spec.trained)
        log::warning(fmt::format("the adapter has a lora_dropout of {}, and titanite trains without dropout",
                                 adapter->dropout()));
    tuning.fp8 = model.fp8;
    tuning.optimizer = model.optimizer.value_or(OptimizerKind::adamw);
    if (model.tuning.quantize == Quantize::none) return tuning;
    if (!spec.trained) tuning.frozen.fill(true);
    if (!can_quantize(tuned))
        throw InputError(
            "--quantize nf4 is for the decoder's frozen matrices, and this run trains them all. Add --lora-rank or "
            "--freeze decoder");
    tuning.quantize = Quantize::nf4;
    return tuning;
}

bool can_quantize(ModelSpec spec) {
    const std::vector<TensorSlice> tensors = all_tensors(spec);
    spec.tuning.quantize = Quantize::nf4;
    return std::ranges::any_of(
        tensors, [&](const TensorSlice& tensor) { return spec.tuning.quantizes(tensor.name, tensor.shape.size()); });
}

std::string describe_tuning(const ModelSpec& spec) {
    const Tuning& tuning = spec.tuning;
    const Tuning plain;
    if (tuning.adapted.empty() && tuning.frozen == plain.frozen && tuning.lr_scales == plain.lr_scales) return "";
    const char* quantized = tuning.quantize == Quantize::nf4 ? "; the decoder's frozen matrices are in NF4" : "";
    std::map<ModelPart, int64_t> trained;
    std::set<ModelPart> frozen;
    for (const TensorSlice& tensor : all_tensors(spec, true)) {
        if (tuning.trains(tensor.name)) {
            trained[part_of(tensor.name)] += tensor.whole_size();
        } else {
            frozen.insert(part_of(tensor.name));
        }
    }
    const auto called = [&](ModelPart part) {
        return part == ModelPart::embedding && spec.config.decoder.tied ? "embedding and head" : name_of(part);
    };
    Names learning;
    for (const auto& [part, count] : trained) {
        const double scale = tuning.lr_scales[static_cast<int>(part)];
        learning.push_back(fmt::format("{} ({}{})", called(part), format_count(count),
                                       scale != 1 ? fmt::format(", lr x {}", scale) : ""));
    }
    if (!tuning.adapted.empty()) {
        return fmt::format(
            "{}LoRA of rank {} and alpha {}{} on {}{}: {}{}", tuning.rslora ? "rs" : "", tuning.usual.rank,
            tuning.usual.alpha, tuning.exceptions.empty() ? "" : ", or as its patterns say,",
            count_of(std::ssize(tuning.adapted), "module"),
            tuning.unfrozen.empty() ? ""
                                    : fmt::format(", and {} in full", count_of(std::ssize(tuning.unfrozen), "tensor")),
            fmt::join(learning, ", "), quantized);
    }
    Names kept;
    for (const ModelPart part : frozen) kept.emplace_back(called(part));
    return fmt::format("{}{}{}{}", fmt::join(learning, ", "), kept.empty() ? "" : "; frozen: ", fmt::join(kept, ", "),
                       quantized);
}

}  // namespace titanite
