#include "model/generator.h"

#include <omp.h>

#include <cmath>

#include "core/text.h"
#include "data/workers.h"
#include "kernels/cross_entropy.h"
#include "kernels/elementwise.h"

namespace titanite {
namespace {

GenerationCache make_cache(Device& device, const ModelSpec& spec, int64_t slots, int64_t capacity) {
    const DecoderConfig& config = spec.config.decoder;
    GenerationCache cache;
    for (const MixerConfig& mixer : config.mixers) {
        GenerationCache::Layer& layer = cache.layers.emplace_back();
        if (mixer.delta_net) {
            const DeltaNetConfig& heads = *config.delta_net;
            layer.state = device.empty(DType::fp32, slots * heads.value_heads * heads.key_size, heads.value_size);
            layer.recent = device.empty(spec.dtype, slots * (heads.taps - 1), heads.channels());
        } else {
            layer.keys_and_values = device.empty(spec.dtype, slots * capacity, 2 * config.key_heads * config.head_size);
        }
    }
    return cache;
}

// The cache may take half of the memory that is left, or all of it for a single sequence.
int64_t slots_that_fit(const Model& model, int64_t most, int64_t capacity) {
    const auto nowhere = Device::null();
    const GenerationCache one = make_cache(*nowhere, model.spec(), 1, capacity);
    const int64_t bytes = nowhere->arena().used();
    const int64_t room = model.device().arena().capacity() - model.device().arena().used();
    if (bytes > room) {
        throw InputError(
            "the KV cache for {} tokens needs {}, which does not fit; lower --max-new-tokens or --max-pixels", capacity,
            format_bytes(bytes));
    }
    const int64_t logits = model.spec().config.decoder.vocabulary * size_of(DType::fp32);
    return std::clamp<int64_t>(std::min(room / 2 / (bytes + logits), INT32_MAX / capacity), 1, most);
}

void append_run(std::vector<int32_t>& rows, int64_t first, int64_t count) {
    for (int64_t row = first; row < first + count; row++) rows.push_back(static_cast<int32_t>(row));
}

Tensor upload_list(Device& device, const std::vector<int32_t>& list) { return device.upload(list, std::ssize(list)); }

}  // namespace

Generator::Generator(Model& model, int64_t most_slots, int64_t capacity, const Sampling& sampling,
                     std::vector<int32_t> stops)
    : model_(model),
      capacity_(capacity),
      sampling_(sampling),
      stops_(std::move(stops)),
      slots_(slots_that_fit(model, most_slots, capacity)),
      cache_(make_cache(model.device(), model.spec(), slots(), capacity)) {
    for (const GenerationCache::Layer& layer : cache_.layers) {  // a pass carries these along even for a free slot
        if (layer.state) model.device().run(Zero{layer.state});
        if (layer.recent) model.device().run(Zero{layer.recent});
    }
}

int64_t Generator::running() const {
    return std::ranges::count_if(slots_, [](const auto& slot) { return slot.has_value(); });
}

void Generator::start(Request request) {
    const int64_t slot = std::ranges::find_if(slots_, std::logical_not()) - slots_.begin();
    EXPECT(slot < slots() && std::ssize(request.prompt.input_ids) + request.limit <= capacity_);
    slots_[slot] = Sequence{std::move(request)};
    for (const GenerationCache::Layer& layer : cache_.layers) {
        for (const Tensor& all : {layer.state, layer.recent}) {
            const int64_t rows = all.rows() / slots();
            if (all) model_.device().run(Zero{all.slice_rows(slot * rows, rows)});
        }
    }
}

std::vector<NextToken> Generator::advance() {
    const std::vector<int32_t> tokens = pick(next_logits());
    std::vector<NextToken> news;
    for (std::optional<Sequence>& slot : slots_) {
        if (!slot) continue;
        const int32_t token = tokens[news.size()];
        const bool is_stop = std::ranges::count(stops_, token) > 0;
        slot->length += std::ssize(slot->request.prompt.input_ids);
        slot->request.prompt = {.input_ids = {token}};
        news.push_back({slot->request.id, token, is_stop, is_stop || ++slot->answered == slot->request.limit});
        if (news.back().is_last) slot.reset();
    }
    return news;
}

// A row for each running sequence.
Tensor Generator::next_logits() {
    Device& device = model_.device();
    std::vector<SampleShape> shapes;
    const PackedSamples packed = pack(shapes);
    place_keys(shapes);
    if (model_.spec().config.decoder.delta_net) place_recent_inputs(shapes);
    std::vector<int32_t> last_rows;
    for (int64_t slot = 0; slot < slots(); slot++) {
        if (slots_[slot]) last_rows.push_back(packed.sample_offsets[slot + 1] - 1);
    }

    const BatchPlan plan = plan_batch(std::move(shapes), 1, std::ssize(packed.ids));
    auto batch = std::make_shared<MicroBatch>(upload_micro_batch(model_, plan, 0, packed));
    batch->target_rows = upload_list(device, last_rows);
    batch->logits = device.empty(DType::fp32, std::ssize(last_rows), model_.spec().config.decoder.vocabulary);
    batch->decoder.cache = &cache_;
    const Runner::Outline outline{.has_images = plan.micro_batches[0][0].images > 0};
    model_.runner().run({&outline, 1}, false, [&](int, int) { return batch; });
    return batch->logits;
}

// Each slot's new tokens, at the positions that follow its old ones.
PackedSamples Generator::pack(std::vector<SampleShape>& shapes) {
    const ImageProcessor* processor = model_.spec().images ? &*model_.spec().images : nullptr;
    const Sample nothing;
    PackedSamples packed;
    std::vector<PixelJob> jobs;
    for (std::optional<Sequence>& slot : slots_) {
        if (slot) slot->request.prompt.labels.clear();
        const Sample& tokens = slot ? slot->request.prompt : nothing;
        const int64_t before = std::ssize(packed.positions);
        shapes.push_back(tokens.shape());
        std::ranges::move(packed.lay_out(tokens, processor, {}), std::back_inserter(jobs));
        if (!slot) continue;
        const std::span positions = std::span(packed.positions).subspan(before);
        for (int32_t& position : positions) position += slot->next_position;
        slot->next_position = std::ranges::max(positions) + 1;
    }
    if (jobs.empty()) return packed;
    packed.make_room_for_pixels(*processor);
    map_on_threads(std::ssize(jobs), omp_get_max_threads(), [&](int64_t job) {
        int64_t bytes_read = 0;
        packed.decode(jobs[job], *processor, bytes_read);
        return bytes_read;
    });
    return packed;
}

// Most answers end long before their limit, so a slot's rows are cleared only a little ahead of need.
void Generator::clear_ahead(int64_t slot, int64_t length) {
    int64_t& cleared = slots_[slot]->cleared;
    if (length <= cleared) return;
    const int64_t first = std::exchange(cleared, std::min(length + 64, capacity_));
    for (const GenerationCache::Layer& layer : cache_.layers) {
        if (layer.keys_and_values)
            model_.device().run(Zero{layer.keys_and_values.slice_rows(slot * capacity_ + first, cleared - first)});
    }
}

void Generator::place_keys(const std::vector<SampleShape>& shapes) {
    Sequences sequences{.causal = true};
    std::vector<int32_t> new_rows, query_offsets{0}, key_offsets{0};
    for (int64_t slot = 0; slot < slots(); slot++) {
        const int64_t old = slots_[slot] ? slots_[slot]->length : 0, count = shapes[slot].tokens;
        if (slots_[slot]) clear_ahead(slot, old + count);
        append_run(new_rows, slot * capacity_ + old, count);
        query_offsets.insert(query_offsets.end(), 2, static_cast<int32_t>(new_rows.size()));
        key_offsets.push_back(static_cast<int32_t>(slot * capacity_ + old + count));
        key_offsets.push_back(static_cast<int32_t>((slot + 1) * capacity_));
        sequences.longest = std::max(sequences.longest, old + count);
        sequences.pairs += count * old + count * (count + 1) / 2;
    }
    Device& device = model_.device();
    sequences.query_offsets = upload_list(device, query_offsets);
    sequences.key_offsets = upload_list(device, key_offsets);
    cache_.sequences = sequences;
    cache_.new_rows = upload_list(device, new_rows);
}

void Generator::place_recent_inputs(const std::vector<SampleShape>& shapes) {
    const int64_t kept = model_.spec().config.decoder.delta_net->taps - 1;
    std::vector<int32_t> offsets{0}, recent_at, new_at, last_at;
    for (const SampleShape& shape : shapes) {
        const int64_t first = offsets.back();
        append_run(recent_at, first, kept);
        append_run(new_at, first + kept, shape.tokens);
        append_run(last_at, first + shape.tokens, kept);
        offsets.push_back(static_cast<int32_t>(first + kept + shape.tokens));
    }
    Device& device = model_.device();
    cache_.joined_offsets = upload_list(device, offsets);
    cache_.recent_at = upload_list(device, recent_at);
    cache_.new_at = upload_list(device, new_at);
    cache_.last_at = upload_list(device, last_at);
}

// The likeliest token is found on the device, so the logits come to the host only to be drawn from.
std::vector<int32_t> Generator::pick(const Tensor& logits) const {
    Device& device = model_.device();
    const int64_t rows = logits.rows(), ids = logits.columns();
    const Tensor on_device = device.empty(DType::fp32, rows, 4);
    device.run(SummarizeLogits{on_device, logits, device.zeros(DType::int32, rows), 0});
    const std::vector<float> summaries = device.download<float>(on_device);
    std::vector<int32_t> likeliest;
    for (int64_t row = 0; row < rows; row++) {
        const float* summary = &summaries[4 * row];
        if (!std::isfinite(summary[SummarizeLogits::largest] + summary[SummarizeLogits::sum]))
            throw RunError("the model's output is not finite, so its weights are damaged or have diverged");
        likeliest.push_back(static_cast<int32_t>(summary[SummarizeLogits::best_id]));
    }
    if (sampling_.temperature == 0) return likeliest;

    std::vector<double> draws;
    for (const std::optional<Sequence>& slot : slots_) {
        if (slot) draws.push_back(slot->request.random.uniform(slot->answered));
    }
    const std::vector<float> all = device.download<float>(logits);
    return map_on_threads(rows, omp_get_max_threads(), [&](int64_t row) {
        return sampling_.pick({all.begin() + row * ids, all.begin() + (row + 1) * ids}, draws[row]);
    });
}

}  // namespace titanite
