#include "model/io/weights.h"

#include <fmt/ranges.h>

#include <cmath>
#include <cstring>
#include <set>

#include "core/random.h"
#include "model/io/carried.h"
#include "model/io/quantize.h"

namespace titanite {
namespace {

void draw(const Chunk& chunk, uint64_t seed, std::span<float> values) {
    const Random random(seed, chunk.slice.name);
    const Init init = chunk.param.init;
    chunk.for_each_run([&](int64_t first, Extent part) {
#pragma omp parallel for if (part.count > 256)
        for (int64_t i = 0; i < part.count; i++) {
            const float value = init.bound > 0
                                    ? init.mean + static_cast<float>((2 * random.uniform(first + i) - 1) * init.bound)
                                    : init.mean + init.deviation * random.normal(first + i);
            values[part.first + i] = init.logarithm ? std::log(value) : value;
        }
    });
}

void check_tensor(const HfWeights& hf_weights, const std::string& name, const TensorSlice& slice) {
    const StoredTensor& tensor = hf_weights.tensor(name);
    const std::string file = hf_weights.file_of(name).file().path().string();
    if (tensor.shape != stored_shape(slice)) {
        throw InputError("{}: tensor {} has shape {}, but config.json calls for {}", file, name, tensor.shape,
                         stored_shape(slice));
    }
    if (!tensor.is_float()) {
        throw InputError("{}: tensor {} is {}; use a checkpoint in F32, BF16 or F16", file, name, tensor.dtype);
    }
}

// transformers would untie such a pair, against the config, so there is no safe guess.
void check_copy(const HfWeights& hf_weights, const std::vector<std::string>& names, const Chunk& chunk,
                std::span<const float> values) {
    std::vector<float> copy(values.size());
    chunk.read(hf_weights.file_of(names[1]), names[1], copy);
    if (std::memcmp(copy.data(), values.data(), values.size_bytes()) != 0) {
        throw InputError("{}: config.json ties {} to {}, but they differ; set tie_word_embeddings to false",
                         hf_weights.folder().string(), names[1], names[0]);
    }
}

// A tied checkpoint may have its table under either name, and an adapter may need both.
std::string name_or_twin(const HfWeights& hf_weights, const ModelConfig& config, const std::string& name) {
    const std::string table = config.decoder_prefix() + ".embed_tokens.weight";
    if (hf_weights.has(name) || (name != table && name != "lm_head.weight")) return name;
    return name == table ? "lm_head.weight" : table;
}

std::vector<int32_t> quantized(ParamBuffer& buffer, const FirstWeights& first, const ModelConfig& config) {
    return quantize_shard(buffer,
                          [&](const Chunk& chunk, std::span<float> values) { first.fill(chunk, config, values); });
}

}  // namespace

void check_tensors(ModelSpec spec, const HfWeights& hf_weights, const PeftAdapter* adapter) {
    spec.config.decoder.tied |= spec.tuning.unties;
    std::set<std::string> used;
    for (const TensorSlice& slice : all_tensors(spec)) {
        for (const std::string& name : stored_names(slice, spec.config, hf_weights.types())) {
            check_tensor(hf_weights, name, slice);
            used.insert(name);
        }
    }
    for (const std::string& name : hf_weights.names()) {
        if (used.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;  // old files store RoPE's table
        if (is_carried(spec.config, name) && hf_weights.tensor(name).is_float()) continue;
        throw InputError("{}: tensor {} has no place in the model that config.json describes",
                         hf_weights.file_of(name).file().path().string(), name);
    }
    if (adapter == nullptr) return;
    adapter->check_copies([&](const std::string& name, int64_t first, std::span<float> values) {
        const std::string stored = name_or_twin(hf_weights, spec.config, name);
        hf_weights.file_of(stored).read(stored, first, values);
    });
}

void FirstWeights::fill(const Chunk& chunk, const ModelConfig& config, std::span<float> values) const {
    if (adapter != nullptr && adapter->has(chunk.slice.name)) return adapter->read(chunk, values);
    if (hf_weights == nullptr || is_adapter(chunk.slice.name)) return draw(chunk, seed, values);
    const std::vector<std::string> names = stored_names(chunk.slice, config, hf_weights->types());
    const std::string name = name_or_twin(*hf_weights, config, names[0]);
    chunk.read(hf_weights->file_of(name), name, values);
    if (names.size() > 1) check_copy(*hf_weights, names, chunk, values);
}

void load_weights(Model& model, const FirstWeights& first) {
    std::vector<float> values;
    for_each_chunk(model, [&](const Chunk& chunk) {
        if (chunk.buffer.kind().quantized) return;
        values.resize(chunk.extent.count);
        first.fill(chunk, model.spec().config, values);
        // A row that no sample uses would pass every step, and come to light only when the model is saved.
        if (model.spec().trained && !all_finite(values))
            throw RunError("{} is not finite before step 1, so the model's weights are damaged", chunk.slice.name);
        chunk.buffer.write(chunk.in_buffer, values);
    });
    for (ParamBuffer& buffer : model.parameters().buffers()) {
        const Tensor& shard = buffer.own().weights;
        if (buffer.kind().quantized)
            model.device().upload(shard, quantized(buffer, first, model.spec().config).data(), shard.bytes());
    }
    model.parameters().gather_replicated();
}

void check_frozen_weights(Model& model, const FirstWeights& first) {
    for (ParamBuffer& buffer : model.parameters().buffers()) {
        if (!buffer.kind().quantized || !buffer.is_first_copy()) continue;
        if (model.device().download<int32_t>(buffer.own().weights.as(DType::int32)) ==
            quantized(buffer, first, model.spec().config))
            continue;
        throw InputError("{}: a tensor of {} was changed during the run, and the saved model needs it; put it back",
                         first.hf_weights->folder().string(), buffer.name());
    }
    std::vector<float> values;
    for_each_chunk(model, [&](const Chunk& chunk) {
        if (chunk.buffer.kind().trained || chunk.buffer.kind().quantized || !chunk.buffer.is_first_copy()) return;
        values.resize(chunk.extent.count);
        first.fill(chunk, model.spec().config, values);
        const Tensor held =
            chunk.buffer.own().weights.slice_rows(chunk.in_buffer - chunk.buffer.shard().first, chunk.extent.count);
        with_float_type(held.dtype(), [&]<class T>(T) {
            if (std::ranges::equal(model.device().download<T>(held), values, {}, {}, narrow<T>)) return;
            throw InputError("{}: tensor {} was changed during the run, and the saved model needs it; put it back",
                             first.hf_weights->folder().string(), chunk.slice.name);
        });
    });
}

}  // namespace titanite
