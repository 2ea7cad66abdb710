#include "model/io/hf_weights.h"

#include "core/checksum.h"
#include "core/json.h"

namespace titanite {

HfWeights::HfWeights(const fs::path& folder)
    : folder_(folder),
      is_text_part_(fs::exists(folder / "config.json") &&
                    JsonConfig(folder / "config.json").get<std::string>("model_type", "").ends_with("_text")) {
    if (fs::exists(folder / single_weights_file)) {
        add_file(single_weights_file);
    } else if (fs::exists(folder / weights_index_file)) {
        open_shards();
    } else if (fs::exists(folder / manifest_file)) {
        throw InputError(
            "{0}: this is a training checkpoint. Make a model of it with `titanite export --checkpoint {0} --out DIR`",
            folder.string());
    } else if (fs::exists(folder / "pytorch_model.bin") || fs::exists(folder / "pytorch_model.bin.index.json")) {
        throw InputError(
            "{}: its weights are PyTorch pickles. Load it in transformers and call save_pretrained, which writes "
            "safetensors",
            folder.string());
    } else {
        throw InputError(
            "{}: there are no weights here: neither {} nor {}. To train from random weights, pass --init scratch",
            folder.string(), single_weights_file, weights_index_file);
    }
    changed_at_opening_ = changed_at();
}

// transformers saves a text model that it took out of a vision model under the names that it had there.
std::string HfWeights::usual_name(const std::string& stored) const {
    constexpr std::string_view nested = "model.language_model.";
    return is_text_part_ && stored.starts_with(nested) ? "model." + stored.substr(nested.size()) : stored;
}

void HfWeights::open_shards() {
    const fs::path path = folder_ / weights_index_file;
    // The index can name tens of thousands of tensors, too many for an ordered Json.
    const nlohmann::json index = nlohmann::json::parse(read_file(path), nullptr, false);
    if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
        throw InputError("{}: expected a JSON object with a weight_map; download or copy it again", path.string());
    }
    for (const auto& entry : index["weight_map"].items()) {
        if (!entry.value().is_string()) throw InputError("{}: tensor {} has no file name", path.string(), entry.key());
        const std::string file = entry.value();
        if (!files_.contains(file)) {
            if (!fs::exists(folder_ / file)) {
                throw InputError("{}: this shard is missing, though {} lists it; download or copy it again",
                                 (folder_ / file).string(), weights_index_file);
            }
            add_file(file);
        }
        if (!files_.at(file).tensors().contains(usual_name(entry.key()))) {
            throw InputError("{}: it lacks tensor {}, which {} says is there; the files are not from one checkpoint",
                             (folder_ / file).string(), entry.key(), weights_index_file);
        }
    }
}

void HfWeights::add_file(const std::string& name) {
    SafetensorsFile& file = files_.emplace(name, SafetensorsFile::open(folder_ / name)).first->second;
    if (is_text_part_) file.rename([&](const std::string& stored) { return usual_name(stored); });
    for (const auto& [tensor, stored] : file.tensors()) {
        types_[tensor] = stored.dtype;
        if (!file_of_.emplace(tensor, &file).second) {
            throw InputError("{}: tensor {} is also in {}; the files are not from one checkpoint",
                             file.file().path().string(), tensor, file_of(tensor).file().path().string());
        }
    }
}

std::vector<std::string> HfWeights::names() const {
    std::vector<std::string> result;
    result.reserve(file_of_.size());
    for (const auto& entry : file_of_) result.push_back(entry.first);
    return result;
}

std::string HfWeights::fingerprint() const {
    std::vector<fs::path> paths;
    paths.reserve(files_.size());
    for (const auto& entry : files_) paths.push_back(entry.second.file().path());
    return titanite::fingerprint(paths);
}

int64_t HfWeights::changed_at() const {
    int64_t latest = 0;
    for (const auto& entry : files_) latest = std::max(latest, entry.second.file().changed_at());
    return latest;
}

const SafetensorsFile& HfWeights::file_of(const std::string& name) const {
    if (!has(name))
        throw InputError("{}: tensor {} is missing, though config.json calls for it", folder_.string(), name);
    return *file_of_.at(name);
}

// The two fused layouts share their names. Either matrix may be square, but never both, so the pair always decides.
ExpertLayout HfWeights::expert_layout(const ModelConfig& config) const {
    if (!config.decoder.experts) return ExpertLayout::fused;
    const ExpertsConfig& experts = *config.decoder.experts;
    const auto layer = std::find(experts.in_layer.begin(), experts.in_layer.end(), true) - experts.in_layer.begin();
    const std::string prefix = fmt::format("{}.layers.{}.mlp.experts.", config.decoder_prefix(), layer);
    if (!has(prefix + "gate_up_proj")) return ExpertLayout::separate;
    const int64_t width = config.decoder.width;
    const bool transposed =
        width != 2 * experts.width
            ? tensor(prefix + "gate_up_proj").shape == std::vector{experts.count, width, 2 * experts.width}
            : tensor(prefix + "down_proj").shape == std::vector{experts.count, experts.width, width};
    return transposed ? ExpertLayout::fused_transposed : ExpertLayout::fused;
}

bool transformers_can_transpose(const DecoderConfig& config) {
    return config.experts->may_be_transposed && config.width != config.experts->width &&
           config.width != 2 * config.experts->width;
}

// As the published checkpoints have them, where that is safe.
ExpertLayout usual_expert_layout(const ModelConfig& config) {
    if (!config.vision || !config.decoder.experts) return ExpertLayout::separate;
    return transformers_can_transpose(config.decoder) ? ExpertLayout::fused_transposed : ExpertLayout::fused;
}

}  // namespace titanite
