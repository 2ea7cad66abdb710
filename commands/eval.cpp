// titanite eval: one pass over the data, with no gradients.
#include <fmt/format.h>

#include <cmath>

#include "commands/commands.h"
#include "commands/setup/attention_plans.h"
#include "commands/train/evaluation.h"
#include "core/json.h"
#include "core/log.h"
#include "core/text.h"

namespace titanite {

void run_eval(const Settings& settings, World& world) {
    const ModelSource source(settings.model, Command::eval);
    Machine machine(settings.machine, settings.layout, world, source.spec);
    DataFeed data(settings, source, machine, world);
    data.warn_if_lowered(settings.batch.micro_tokens);
    prepare_attention(machine, source.spec, settings.batch.size, data.micro_tokens());
    const auto model = build_model(source, machine.mesh, settings.seed);
    log::note(fmt::format("scoring {}{} on {}{}", settings.model.from_scratch ? "random weights" : settings.model.name,
                          source.adapter ? " with " + settings.model.tuning.adapter : "",
                          settings.data.eval_split ? "the samples held out of " : "",
                          fmt::join(settings.data.files, ", ")));

    const Scores all = score_all(*model, data, world);
    log::end_progress();
    data.report();

    const double loss = all.loss / static_cast<double>(all.labels);
    const double exact = static_cast<double>(all.exact_samples) / static_cast<double>(all.labelled_samples);
    if (!std::isfinite(loss))
        throw RunError("the loss is not finite, so the model's weights are damaged or have diverged");
    if (world.rank() != 0) return;
    if (settings.json) {
        fmt::print("{}", json_line({{"loss", loss},
                                    {"perplexity", std::exp(loss)},
                                    {"samples", all.samples},
                                    {"label_tokens", all.labels},
                                    {"exact_match", exact},
                                    {"skipped", data.loader.tally().skipped.size()}}));
    } else {
        fmt::print("loss {:.4f}, perplexity {:.4f}, exact match {:.1f}%, on {} with {}\n", loss, std::exp(loss),
                   100 * exact, count_of(all.samples, "sample"), count_of(all.labels, "supervised token"));
    }
}

}  // namespace titanite
