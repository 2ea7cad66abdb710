#include "model/step.h"

#include "model/micro_batch.h"

namespace titanite {
namespace {

// `rows` has a loss and a hit for each label, in the order of the packs.
Scores add_up(const std::vector<float>& rows, const BatchPlan& plan, const std::vector<Pack>& packs) {
    Scores scores;
    for (const Pack& pack : packs) {
        for (const int sample : pack.samples) {
            const int64_t labels = plan.samples[sample].labels;
            bool exact = labels > 0;
            for (int64_t row = scores.labels; row < scores.labels + labels; row++) {
                scores.loss += rows[2 * row];
                exact = exact && rows[2 * row + 1] != 0;
            }
            scores += {.labels = labels, .samples = 1, .labelled_samples = labels > 0, .exact_samples = exact};
        }
    }
    return scores;
}

int64_t count_routers(const ExpertsConfig& config) {
    return std::count(config.in_layer.begin(), config.in_layer.end(), true);
}

// `tally` is MicroBatch::router_tally, summed over all ranks.
RouterMetrics sum_up_routers(const std::vector<float>& tally, const ExpertsConfig& config, int64_t tokens) {
    RouterMetrics metrics;
    const auto routers = static_cast<double>(count_routers(config));
    const double even_share = static_cast<double>(tokens * config.per_token) / static_cast<double>(config.count);
    for (size_t layer = 0; layer < config.in_layer.size(); layer++) {
        if (!config.in_layer[layer]) continue;
        const std::span counts(&tally[layer * (config.count + 1)], config.count);
        metrics.balance_loss +=
            tally[layer * (config.count + 1) + config.count] / (routers * static_cast<double>(tokens));
        metrics.busiest = std::max(metrics.busiest, *std::max_element(counts.begin(), counts.end()) / even_share);
        metrics.idle += static_cast<double>(std::count(counts.begin(), counts.end(), 0.0F)) /
                        (routers * static_cast<double>(config.count));
    }
    return metrics;
}

}  // namespace

Scores& Scores::operator+=(const Scores& other) {
    loss += other.loss;
    labels += other.labels;
    samples += other.samples;
    labelled_samples += other.labelled_samples;
    exact_samples += other.exact_samples;
    return *this;
}

BatchResult run_batch(Model& model, const BatchPlan& plan, std::span<const PackedSamples> packs, bool only_forward) {
    const ModelSpec& spec = model.spec();
    const bool training = spec.trained && !only_forward;
    Mesh& mesh = model.mesh();
    Device& device = model.device();
    const Labelled labelled(device, Label{.pass = "metrics"});  // the runner labels its own work
    const bool has_head = mesh.layout().has_head(mesh.rank());
    const std::vector<Pack>& mine = plan.packs[has_head ? mesh.layout().data_rank_of(mesh.rank()) : 0];
    Cuts labels;
    for (const Pack& pack : mine) labels.bounds.push_back(labels.total() + (has_head ? pack.labels : 0));
    const Tensor scores = device.empty(DType::fp32, labels.total(), 2);

    const std::optional<ExpertsConfig>& experts = spec.config.decoder.experts;
    const bool routes = training && experts && count_routers(*experts) > 0;
    const Tensor tally = routes ? device.zeros(DType::fp32, spec.config.decoder.layers, experts->count + 1) : Tensor();

    BatchResult result;
    const PackedSamples nothing;
    model.runner().run(static_cast<int>(mine.size()), training, [&](int index) {
        MicroBatch batch = upload_micro_batch(model, plan, index, packs.empty() ? nothing : packs[index]);
        batch.scores = scores.slice_rows(labels[index].first, labels[index].count);
        batch.gradient_scale = 1.0F / static_cast<float>(std::max<int64_t>(plan.labels, 1));
        batch.router_tally = tally;
        result.tokens += batch.tokens_through;
        if (routes)
            batch.balance_scale =
                static_cast<float>(spec.balance_weight / static_cast<double>(plan.tokens * count_routers(*experts)));
        return std::make_shared<MicroBatch>(std::move(batch));
    });

    const std::vector<float> rows = device.download<float>(scores);
    if (has_head && mesh.sharing().index() == 0) result.scores = add_up(rows, plan, mine);
    if (routes)
        result.routers = sum_up_routers(device.download<float>(mesh.all().all_reduce(tally)), *experts, plan.tokens);
    return result;
}

}  // namespace titanite
