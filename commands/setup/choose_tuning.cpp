#include "commands/setup/choose_tuning.h"

#include <fmt/format.h>

#include <charconv>
#include <map>
#include <sstream>

#include "core/log.h"
#include "core/text.h"
#include "model/io/pieces.h"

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

// transformers keeps routers and experts as bare parameters, which PEFT's adapters for linear layers do not reach.
bool can_be_adapted(const Piece& tensor) {
    const ModelPart part = part_of(tensor.name);
    return tensor.shape.size() == 2 && part != ModelPart::embedding && part != ModelPart::router &&
           !name_matches("*.experts.*", tensor.name) && !name_matches("*.pos_embed.*", tensor.name);
}

class Chooser {
public:
    explicit Chooser(const ModelSpec& spec) : tied_(spec.config.decoder.tied), tensors_(all_tensors(spec)) {
        for (const Piece& tensor : tensors_) parts_.insert(part_of(tensor.name));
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

    // As in PEFT, a target is the end of a module's name, or all-linear. It may also be a glob, or a part.
    void adapt(const std::string& target) {
        bool found = false;
        for (const Piece& tensor : tensors_) {
            const ModelPart part = part_of(tensor.name);
            const std::string module = module_of(tensor.name);
            const bool matches = target == name_of(part) || (target == "all-linear" && part != ModelPart::head) ||
                                 name_matches(target, module) || name_matches("*." + target, module);
            if (!matches || !can_be_adapted(tensor)) continue;
            found = true;
            if (!tuning.frozen[static_cast<int>(part)]) tuning.adapted.insert(module);
        }
        if (found) return;
        const bool wants_tied = tied_ && (target == "head" || target == "lm_head");
        throw InputError("--lora-targets {:.80} matches no product that can have an adapter{}. This model has:\n{}",
                         target, wants_tied ? ", since the head is tied to the embedding" : "", list_products());
    }

    void check_something_learns(bool with_lora) const {
        const auto learns = [&](const Piece& tensor) { return tuning.trains(tensor.name); };
        if (with_lora ? !tuning.adapted.empty() : std::any_of(tensors_.begin(), tensors_.end(), learns)) return;
        throw InputError("--freeze leaves nothing to train{}. This model's parts are {}",
                         with_lora ? ": a frozen part gets no adapters" : "", list_parts());
    }

    void warn_of_idle_rates() const {
        for (const auto& [part, factor] : scaled_) {
            const auto learns = [&, part = part](const Piece& tensor) {
                return part_of(tensor.name) == part &&
                       (tuning.trains(tensor.name) || tuning.adapted.contains(module_of(tensor.name)));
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

    std::string list_products() const {
        std::map<ModelPart, std::set<std::string>> endings;
        for (const Piece& tensor : tensors_) {
            const std::string module = module_of(tensor.name);
            if (can_be_adapted(tensor)) endings[part_of(tensor.name)].insert(module.substr(module.rfind('.') + 1));
        }
        Names lines;
        for (const auto& [part, names] : endings)
            lines.push_back(fmt::format("  {}: {}", name_of(part), fmt::join(names, ", ")));
        return fmt::to_string(fmt::join(lines, "\n"));
    }

    bool tied_;
    std::vector<Piece> tensors_;
    std::set<ModelPart> parts_;
    std::map<ModelPart, double> scaled_;
};

}  // namespace

Tuning choose_tuning(const Options& options, const ModelSpec& spec) {
    if (!options.lora_rank && (options.lora_alpha || !options.lora_targets.empty()))
        throw InputError("--lora-{} needs --lora-rank", options.lora_alpha ? "alpha" : "targets");
    if (options.freeze.empty() && options.lr_scale.empty() && !options.lora_rank) return {};

    Chooser chooser(spec);
    for (const std::string& name : split_at_commas(options.freeze)) chooser.freeze(name);
    for (const std::string& setting : split_at_commas(options.lr_scale)) chooser.scale(setting);
    if (options.lora_rank) {
        chooser.tuning.rank = *options.lora_rank;
        chooser.tuning.alpha = options.lora_alpha.value_or(2.0 * static_cast<double>(*options.lora_rank));
        const Names targets = split_at_commas(options.lora_targets);
        for (const std::string& target : targets.empty() ? Names{"decoder"} : targets) chooser.adapt(target);
    }
    chooser.check_something_learns(options.lora_rank.has_value());
    chooser.warn_of_idle_rates();
    if (options.lora_rank && options.from_scratch())
        log::warning("with --init scratch, LoRA adapts random weights; its adapter fits no published model");
    return chooser.tuning;
}

std::string describe_tuning(const ModelSpec& spec) {
    const Tuning& tuning = spec.tuning;
    const Tuning plain;
    if (tuning.adapted.empty() && tuning.frozen == plain.frozen && tuning.lr_scales == plain.lr_scales) return "";
    std::map<ModelPart, int64_t> trained;
    std::set<ModelPart> frozen;
    for (const Piece& tensor : all_tensors(spec, true)) {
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
        return fmt::format("LoRA of rank {} and alpha {} on {}: {}", tuning.rank, tuning.alpha,
                           count_of(std::ssize(tuning.adapted), "product"), fmt::join(learning, ", "));
    }
    Names kept;
    for (const ModelPart part : frozen) kept.emplace_back(called(part));
    return fmt::format("{}{}{}", fmt::join(learning, ", "), kept.empty() ? "" : "; frozen: ", fmt::join(kept, ", "));
}

}  // namespace titanite
