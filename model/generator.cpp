#include "model/generator.h"

#include "core/text.h"

namespace titanite {

Generator::Generator(Model& model, int64_t capacity) : model_(model) {
    const DecoderConfig& config = model.spec().config.decoder;
    const int64_t width = 2 * config.key_heads * config.head_size;
    const int64_t attention_layers = std::ranges::count(config.mixers, false, &MixerConfig::delta_net);
    const int64_t bytes = attention_layers * capacity * width * size_of(model.spec().dtype);
    const Arena& arena = model.device().arena();
    if (bytes > arena.capacity() - arena.used()) {
        throw InputError(
            "the KV cache for {} tokens needs {}, which does not fit; lower --max-new-tokens or --max-pixels", capacity,
            format_bytes(bytes));
    }
    Device& device = model.device();
    for (const MixerConfig& mixer : config.mixers) {
        GenerationCache::Layer& layer = cache_.layers.emplace_back();
        if (mixer.delta_net) {
            const DeltaNetConfig& heads = *config.delta_net;
            layer.state = device.zeros(DType::fp32, heads.value_heads * heads.key_size, heads.value_size);
            layer.recent = device.zeros(model.spec().dtype, heads.taps - 1, heads.channels());
        } else {
            layer.keys_and_values = device.empty(model.spec().dtype, capacity, width);
        }
    }
}

std::vector<float> Generator::next_logits(Sample tokens) {
    const ModelSpec& spec = model_.spec();
    Device& device = model_.device();
    const auto count = static_cast<int32_t>(tokens.input_ids.size());
    tokens.labels.assign(count, no_label);

    PackedSamples packed;
    int64_t bytes_read = 0;
    packed.append(tokens, spec.images ? &*spec.images : nullptr, bytes_read);
    for (int32_t& position : packed.positions) position += next_position_;
    const BatchPlan plan = plan_batch({tokens.shape()}, 1, count);

    auto batch = std::make_shared<MicroBatch>(upload_micro_batch(model_, plan, 0, packed));
    batch->target_rows = device.upload(std::vector{count - 1}, 1);
    batch->logits = device.empty(DType::fp32, 1, spec.config.decoder.vocabulary);
    batch->decoder.cache = &cache_;
    Sequences& sequences = batch->decoder.sequences;
    sequences.longest += cache_.length;
    sequences.pairs += cache_.length * count;
    sequences.key_offsets = device.upload(std::vector{0, static_cast<int32_t>(sequences.longest)}, 2);
    const Runner::Outline outline{.has_images = plan.micro_batches[0][0].images > 0};
    model_.runner().run({&outline, 1}, false, [&](int, int) { return batch; });

    cache_.length += count;
    next_position_ = *std::max_element(packed.positions.begin(), packed.positions.end()) + 1;
    return device.download<float>(batch->logits);
}

}  // namespace titanite
