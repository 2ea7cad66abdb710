// titanite eval: one pass over the data, with no gradients.
#include <fmt/format.h>

#include <cmath>

#include "commands/commands.h"
#include "commands/setup/attention_plans.h"
#include "commands/train/evaluation.h"
#include "commands/train/report/history.h"
#include "core/json.h"
#include "core/log.h"
#include "core/text.h"

namespace titanite {
namespace {

std::string describe_weights(const ModelSettings& model) {
    return (model.from_scratch ? "random weights" : model.name) +
           (model.tuning.adapter.empty() ? "" : " with " + model.tuning.adapter);
}

// The reference is on the device before the model is, and gone by then.
void score_reference(ReferenceScores& scores, const ReferenceSettings& asked, ModelSettings start, int64_t seed,
                     const ModelSource& policy, Mesh& mesh, const DataFeed& data) {
    start.tuning.adapter = asked.adapter;
    if (!asked.name.empty()) {
        start.name = asked.name;
        start.from_scratch = asked.from_scratch;
        start.tuning.quantize = asked.quantize.value_or(start.tuning.quantize);
    } else if (!policy.adapter) {
        log::warning(
            "the model is its own reference, so every reward is 0; --reference names the one that DPO started from");
    }
    const ModelSource source(start, Command::eval);
    const auto outline = [](const ModelSource& model) {
        const DecoderConfig& decoder = model.spec.config.decoder;
        return std::tuple(model.spec.config.type, decoder.layers, decoder.width, decoder.heads, decoder.vocabulary,
                          model.encoder.tokenizer().size());
    };
    if (outline(source) != outline(policy))
        throw InputError("--reference {}: it must have the architecture and the tokenizer of --model", start.name);
    log::note("reference: " + describe_weights(start));
    reserve_host_memory(mesh, {source.spec, policy.spec});
    scores.score(*build_model(source, mesh, seed), data.reader, data.loader);
}

// Perplexity and exact match are about tokens, and mean nothing for pairs or clicks.
Json results_of(const Model& model, const AllScores& all, const DataTally& tally) {
    Json results;
    for (const auto& [name, value] : all.figures) results[name] = value;
    if (model.spec().loss.kind == LossKind::sft) {
        results["perplexity"] = std::exp(all.mean_loss());
        results["exact_match"] = static_cast<double>(all.exact_samples) / static_cast<double>(all.labelled_samples);
    }
    results.update({{"samples", all.samples}, {"label_tokens", all.labels}, {"skipped", tally.skipped.size()}});
    return results;
}

}  // namespace

void run_eval(const Settings& settings, World& world) {
    ModelSource source(settings.model, Command::eval);
    Machine machine(settings.machine, settings.layout, world, source.spec);
    DataFeed data(settings, source, machine, world);
    data.warn_if_lowered(settings.batch.micro_tokens);
    prepare_attention(machine, source.spec, settings.batch.size, data.micro_tokens());
    const bool has_pairs = source.spec.loss.takes_pairs();
    ReferenceScores reference(world);
    if (has_pairs)
        score_reference(reference, settings.reference, settings.model, settings.seed, source, machine.mesh, data);
    const auto model = build_model(source, machine.mesh, settings.seed);
    log::note(fmt::format("scoring {} on {}{}", describe_weights(settings.model),
                          settings.data.eval_split ? "the samples held out of " : "",
                          fmt::join(settings.data.files, ", ")));

    const AllScores all = score_all(*model, data, reference, world);
    log::end_progress();
    data.report();

    if (!std::isfinite(all.mean_loss()))
        throw RunError("the loss is not finite, so the model's weights are damaged or have diverged");
    if (world.rank() != 0) return;
    const Json results = results_of(*model, all, data.loader.tally());
    if (settings.json) return fmt::print("{}", json_line(results));
    if (source.spec.loss.kind == LossKind::sft) {
        fmt::print("loss {:.4f}, perplexity {:.4f}, exact match {:.1f}%, token accuracy {:.1f}%, ", all.mean_loss(),
                   std::exp(all.mean_loss()), 100 * results["exact_match"].get<double>(),
                   100 * results["token_accuracy"].get<double>());
    } else {
        for (const auto& [name, value] : all.figures) fmt::print("{} {}, ", title_of(name), format_figure(name, value));
    }
    if (source.spec.config.recommender) return fmt::print("on {}\n", count_of(all.samples, "sample"));
    fmt::print("on {} with {}\n", count_of(all.samples, has_pairs ? "pair" : "sample"),
               count_of(all.labels, "supervised token"));
}

}  // namespace titanite
