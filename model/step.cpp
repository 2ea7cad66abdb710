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

}  // namespace

Scores& Scores::operator+=(const Scores& other) {
    loss += other.loss;
    labels += other.labels;
    samples += other.samples;
    labelled_samples += other.labelled_samples;
    exact_samples += other.exact_samples;
    return *this;
}

Scores run_batch(Model& model, const BatchPlan& plan, std::span<const PackedSamples> packs) {
    const ModelSpec& spec = model.spec();
    Device& device = model.device();
    const std::vector<Pack>& mine = plan.packs[model.parameters().group().index()];
    std::vector<int64_t> first_label{0};
    for (const Pack& pack : mine) first_label.push_back(first_label.back() + pack.labels);
    const Tensor scores = device.empty(DType::fp32, first_label.back(), 2);

    const PackedSamples nothing;
    model.runner().run(static_cast<int>(mine.size()), spec.trained, [&](int index) {
        MicroBatch batch = upload_micro_batch(model, plan, mine[index], packs.empty() ? nothing : packs[index]);
        batch.scores = scores.slice_rows(first_label[index], mine[index].labels);
        batch.gradient_scale = 1.0F / static_cast<float>(std::max<int64_t>(plan.labels, 1));
        return std::make_shared<MicroBatch>(std::move(batch));
    });
    return add_up(device.download<float>(scores), plan, mine);
}

}  // namespace titanite
