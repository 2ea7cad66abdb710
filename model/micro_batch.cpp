#include "model/micro_batch.h"

#include "kernels/patches.h"
#include "kernels/rope.h"
#include "model/model.h"

namespace titanite {
namespace {

AttentionContext make_context(Device& device, const RopeConfig& rope, const Tensor& positions,
                              const std::vector<int32_t>& offsets, const std::vector<int64_t>& lengths, bool causal) {
    AttentionContext context;
    Sequences& sequences = context.sequences;
    sequences.query_offsets = sequences.key_offsets = device.upload(offsets, std::ssize(lengths) + 1);
    sequences.causal = causal;
    for (const int64_t length : lengths) {
        sequences.longest = std::max(sequences.longest, length);
        sequences.pairs += causal ? length * (length + 1) / 2 : length * length;
    }
    const int64_t pairs = std::ssize(rope.frequencies);
    context.rope_table = device.empty(DType::fp32, positions.rows(), 2 * pairs);
    device.run(RopeTable{context.rope_table, positions, device.upload(rope.frequencies, pairs),
                         device.upload(rope.axes, pairs)});
    return context;
}

}  // namespace

MicroBatch upload_micro_batch(const Model& model, const BatchPlan& plan, const Pack& pack,
                              const PackedSamples& samples) {
    Device& device = model.device();
    const ModelSpec& spec = model.spec();
    const ModelConfig& config = spec.config;
    std::vector<int64_t> sample_lengths;
    std::vector<int64_t> image_lengths;
    for (const int sample : pack.samples) {
        sample_lengths.push_back(plan.samples[sample].tokens);
        for (const Grid grid : plan.samples[sample].images) image_lengths.push_back(grid.patches());
    }

    MicroBatch batch;
    batch.ids = device.upload(samples.ids, pack.tokens);
    batch.target_rows = device.upload(samples.target_rows, pack.labels);
    batch.targets = device.upload(samples.targets, pack.labels);
    const Tensor positions = device.upload(samples.positions, pack.tokens, 3);
    batch.decoder = make_context(device, config.decoder.rope, positions, samples.sample_offsets, sample_lengths, true);
    if (!config.vision) return batch;

    const VisionConfig& vision = *config.vision;
    batch.image_rows = device.upload(samples.image_rows, pack.patches / (vision.merge * vision.merge));
    batch.patch_places = device.upload(samples.patch_places, pack.patches, 4);
    batch.vision = make_context(device, vision.rope, batch.patch_places, samples.image_offsets, image_lengths, false);
    batch.patches = device.empty(spec.dtype, pack.patches, vision.patch_values());
    const Tensor pixels = device.upload(samples.pixels, pack.patches, vision.patch_values());
    device.run(NormalizePixels{batch.patches, pixels, spec.images->scale, spec.images->shift});
    return batch;
}

}  // namespace titanite
