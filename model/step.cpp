#include "model/step.h"

#include "model/micro_batch.h"

namespace titanite {
namespace {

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

// What a batch leaves on the device.
struct Issued {
    Tensor scores;  // of this rank's labels
    Tensor tally;   // absent unless routers are trained
    int64_t tokens = 0;
};

// Only a rank with the head reads these shapes. Any other needs just their count, which is the same for all.
const std::vector<MicroBatchShape>& micro_batches_of(const Mesh& mesh, const BatchPlan& plan) {
    return plan.micro_batches[mesh.layout().has_head(mesh.rank()) ? mesh.layout().data_rank_of(mesh.rank()) : 0];
}

std::vector<Runner::Outline> outline(const BatchPlan& plan) {
    std::vector<Runner::Outline> outlines;
    for (int index = 0; index < plan.halves.size(); index++) {
        const Extent halves = plan.halves[index];
        const bool has_images =
            std::ranges::any_of(plan.micro_batches, [&](const std::vector<MicroBatchShape>& micro_batches) {
                return totals_of(micro_batches, halves).images > 0;
            });
        outlines.push_back({static_cast<int>(halves.count), has_images});
    }
    return outlines;
}

// Forward and backward for all the micro-batches. On a GPU this only queues the work, and does not wait for it.
Issued issue_batch(Model& model, const BatchPlan& plan, std::span<const PackedSamples> micro_batches, bool training) {
    const ModelSpec& spec = model.spec();
    Mesh& mesh = model.mesh();
    Device& device = model.device();
    const Labelled labelled(device, Label{.pass = "metrics"});  // the runner labels its own work
    const bool has_head = mesh.layout().has_head(mesh.rank());
    const std::vector<MicroBatchShape>& mine = micro_batches_of(mesh, plan);
    Cuts labels;
    for (const MicroBatchShape& micro_batch : mine)
        labels.bounds.push_back(labels.total() + (has_head ? micro_batch.labels : 0));
    const Tensor scores = device.empty(DType::fp32, labels.total(), 2);

    const std::optional<ExpertsConfig>& experts = spec.config.decoder.experts;
    const bool has_routers = training && experts && count_routers(*experts) > 0;
    const Tensor tally =
        has_routers ? device.zeros(DType::fp32, spec.config.decoder.layers, experts->count + 1) : Tensor();

    int64_t tokens = 0;
    const PackedSamples nothing;
    const auto upload = [&](int number, int half) {
        const auto index = static_cast<int>(plan.halves[number].first + half);
        MicroBatch batch =
            model.network().upload(model, plan, index, micro_batches.empty() ? nothing : micro_batches[index]);
        batch.scores = scores.slice_rows(labels[index].first, labels[index].count);
        batch.gradient_scale = 1.0F / static_cast<float>(std::max<int64_t>(model.loss().terms(plan), 1));
        if (training && has_head) batch.weigh_labels = model.loss().weights(device, plan, mine[index]);
        batch.router_tally = tally;
        tokens += batch.tokens_through;
        if (has_routers)
            batch.balance_scale =
                static_cast<float>(spec.balance_weight / static_cast<double>(plan.tokens * count_routers(*experts)));
        return std::make_shared<MicroBatch>(std::move(batch));
    };
    model.network().begin_batch(plan, micro_batches, training);
    model.runner().run(outline(plan), training, upload);
    model.network().end_batch();
    if (has_routers) mesh.all().all_reduce(tally).wait();
    return {scores, tally, tokens};
}

// Waits for the device. Any `squares` that are given are downloaded too.
BatchResult read_result(Model& model, const BatchPlan& plan, const Issued& issued, const Download& squares = {}) {
    Mesh& mesh = model.mesh();
    const Labelled labelled(model.device(), Label{.pass = "metrics"});
    BatchResult result{.labels = std::vector<LabelScore>(issued.scores.rows()), .tokens = issued.tokens};
    std::vector<float> tally(issued.tally.size());
    model.device().download(
        std::array<Download, 3>{{{result.labels.data(), issued.scores}, {tally.data(), issued.tally}, squares}});

    if (mesh.layout().has_head(mesh.rank()) && mesh.sharing().index() == 0) {
        for (const MicroBatchShape& micro_batch : micro_batches_of(mesh, plan))
            std::ranges::copy(micro_batch.samples, std::back_inserter(result.samples));
    }
    result.for_each_sample(plan, [&](int sample, std::span<const LabelScore> labels) {
        result.scores += model.loss().score(labels, plan, sample);
    });
    if (issued.tally) result.routers = sum_up_routers(tally, *model.spec().config.decoder.experts, plan.tokens);
    return result;
}

}  // namespace

BatchResult run_batch(Model& model, const BatchPlan& plan, std::span<const PackedSamples> micro_batches,
                      bool only_forward) {
    return read_result(model, plan, issue_batch(model, plan, micro_batches, model.spec().trained && !only_forward));
}

BatchResult train_on_batch(Model& model, Optimizer& optimizer, const BatchPlan& plan,
                           std::span<const PackedSamples> micro_batches, int64_t step, double lr) {
    const Issued issued = issue_batch(model, plan, micro_batches, /*training=*/true);
    const Tensor on_device = optimizer.update(step, lr, issued.scores);  // the gradients' sums of squares
    std::vector<float> squares(on_device.size());
    BatchResult result = read_result(model, plan, issued, {squares.data(), on_device});
    result.norm = optimizer.norm_from(squares);
    return result;
}

}  // namespace titanite
