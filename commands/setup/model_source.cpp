#include "commands/setup/model_source.h"

#include "commands/setup/choose_tuning.h"
#include "commands/setup/data_flags.h"
#include "commands/setup/recommender_setup.h"
#include "core/log.h"
#include "core/text.h"
#include "model/io/folder.h"
#include "model/io/weights.h"
#include "model/memory.h"

namespace titanite {
namespace {

ImageProcessor read_image_processor(const EncodingSettings& settings, const fs::path& folder,
                                    const VisionConfig& vision, bool optional) {
    // From scratch a config is enough. The limits are then the published ones: 64 to 16,384 tokens an image.
    const int64_t token_area = vision.patch * vision.merge * vision.patch * vision.merge;
    const ImageProcessor usual{vision.patch, vision.merge, vision.frames, 64 * token_area, 16384 * token_area};
    const ImageProcessor images = ImageProcessor::load(folder, {settings.min_pixels, settings.max_pixels},
                                                       optional ? std::optional(usual) : std::nullopt);
    if (images.patch != vision.patch || images.merge != vision.merge || images.frames != vision.frames) {
        throw InputError(
            "{}: patch_size, merge_size and temporal_patch_size are {}, {} and {} in the image processor's file, but "
            "{}, {} and {} in config.json; make them agree",
            folder.string(), images.patch, images.merge, images.frames, vision.patch, vision.merge, vision.frames);
    }
    return images;
}

ModelSpec read_spec(const ModelSettings& settings, Command command, const fs::path& folder) {
    const bool training = trains(command);
    ModelSpec spec{.config = ModelConfig::load(folder, training),
                   .trained = training,
                   .balance_weight = settings.moe_balance_loss,
                   .loss = settings.loss};
    if (spec.balance_weight > 0 && !spec.config.decoder.experts)
        throw InputError("--moe-balance-loss is for a model with experts, and this one has none");
    apply_table_flags(settings.tables, spec.config.recommender);
    if (spec.config.recommender) spec.loss.kind = LossKind::click;
    spec.expert_layout = usual_expert_layout(spec.config);
    if (spec.config.vision)
        spec.images = read_image_processor(settings.encoding, folder, *spec.config.vision,
                                           settings.from_scratch || command == Command::plan);
    spec.dtype = settings.dtype.value_or(DType::fp32);
    if (settings.fp8 && spec.dtype != DType::bf16)
        throw InputError("--fp8 needs --dtype bf16, and this run would be in fp32");
    return spec;
}

// "Qwen/Qwen3-VL-8B-Instruct" gives "qwen3-vl-8b".
std::string preset_like(const std::string& model) {
    std::string name = lower_case(model);
    for (const std::string_view owner : {"qwen/", "meta-llama/"}) {
        if (name.starts_with(owner)) name.erase(0, owner.size());
    }
    for (const std::string_view kind : {"-instruct", "-thinking"}) {
        if (name.ends_with(kind)) name.resize(name.size() - kind.size());
    }
    return name;
}

}  // namespace

ModelFolder::ModelFolder(const ModelSettings& settings, Command command, bool reads_data) : name(settings.name) {
    const bool planning = command == Command::plan;
    try {
        folder = find_model_folder(settings.name);
    } catch (const InputError&) {
        const std::string usual = reads_data ? settings.name : preset_like(settings.name);
        if (!planning || !is_preset(usual)) throw;
        folder = preset.emplace(usual).path();
    }
    spec = read_spec(settings, command, folder);
    if (spec.loss.takes_pairs()) record_use = RecordUse::preference;
    if (command == Command::generate) record_use = RecordUse::question;
    if (!settings.tuning.adapter.empty()) adapter = std::make_unique<PeftAdapter>(settings.tuning.adapter, spec);
    spec.tuning = choose_tuning(settings, spec, adapter.get());
    if (spec.tuning.unties) spec.config.decoder.tied = false;
    if (!planning || !spec.config.decoder.experts || settings.from_scratch) return;
    try {  // how the experts are stored decides which tensors --replicate and --replicate-below take
        spec.expert_layout = HfWeights(folder).expert_layout(spec.config);
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a plan needs no weights
    }
}

const ModelSpec& ModelFolder::adapt_to(const Dataset& dataset, int64_t batch_size) {
    if (std::optional<RecommenderConfig>& recommender = spec.config.recommender) {
        recommender->batch_size = batch_size;
        measure_bags(*recommender, dataset);
    }
    return spec;
}

Encoder ModelFolder::make_encoder(const EncodingSettings& settings, const fs::path& checkpoint) const {
    if (spec.config.recommender)
        return Encoder(feature_rules(*spec.config.recommender, checkpoint.empty() ? folder : checkpoint));
    const KeptFlags kept = KeptFlags::read(folder);
    EncoderOptions encoder{
        .chat_format =
            settings.chat_format.empty() && settings.chat_template.empty() ? kept.chat_format : settings.chat_format,
        .chat_template = settings.chat_template,
        .template_variables = Json::parse(kept.template_variables),
        .train_on = settings.train_on,
        .max_tokens = settings.max_tokens.value_or(0),
        .vocabulary = spec.config.decoder.vocabulary,
        .images = spec.images,
        .video = {settings.video_fps ? settings.video_fps : kept.video_fps, settings.video_max_frames,
                  settings.video_max_pixels, settings.nested_video_markers.value_or(kept.video_markers != "flat")},
        .end_tokens = spec.config.end_tokens};
    if (const auto& vision = spec.config.vision) {
        encoder.image_token = vision->image_token;
        encoder.vision_start_token = vision->start_token;
        encoder.vision_end_token = vision->end_token;
    }
    encoder.use = record_use;
    if (record_use == RecordUse::preference) encoder.train_on = TrainOn::last_answer;
    const Json given = parse_template_variables(settings.template_variables);
    encoder.template_variables.update(given);
    Encoder made(folder, std::move(encoder));
    for (const auto& [key, value] : given.items()) {
        if (made.takes_chats() && !made.template_reads(key))
            log::note(fmt::format("--template-var {} has no effect, since the chat template does not read it", key));
    }
    return made;
}

ModelSource::ModelSource(const ModelSettings& settings, Command command, const fs::path& checkpoint)
    : ModelFolder(settings, command), encoder(make_encoder(settings.encoding, checkpoint)) {
    if (command == Command::inspect || command == Command::prepare || settings.from_scratch) return;
    std::error_code absent;
    if (fs::exists(folder / "adapter_config.json") && !fs::equivalent(folder, settings.tuning.adapter, absent)) {
        throw InputError(
            "{}: there is an adapter beside the weights, which transformers would apply. Give this folder as --adapter "
            "too, give a merged model such as a run's OUT/model, or move adapter_config.json away to use the weights "
            "without it",
            folder.string());
    }
    hf_weights = std::make_unique<HfWeights>(folder);
    spec.expert_layout = hf_weights->expert_layout(spec.config);
    check_tensors(spec, *hf_weights, adapter.get());
}

std::pair<std::string, std::string> ModelSource::way_to_try() const {
    if (spec.config.recommender) return {"eval", "--data FILE"};
    if (!encoder.takes_chats()) return {"generate", "--raw --prompt 'Once upon a time'"};
    return {"generate", spec.config.vision ? "--prompt 'What is this?' --image PHOTO" : "--prompt 'Who are you?'"};
}

void reserve_host_memory(Mesh& mesh, const std::vector<ModelSpec>& specs) {
    if (mesh.offload() == Offload::none || mesh.device().host().arena().capacity() > 0) return;
    int64_t bytes = 0;
    for (const ModelSpec& spec : specs)
        bytes = std::max(bytes, DryRun(spec, mesh.layout(), mesh.rank(), {Backend::cuda}).host_bytes());
    mesh.device().host().reserve(bytes);
}

std::unique_ptr<Model> build_model(const ModelSource& source, Mesh& mesh, int64_t seed) {
    reserve_host_memory(mesh, {source.spec});
    auto model = std::make_unique<Model>(source.spec, mesh);
    load_weights(*model, {source.hf_weights.get(), static_cast<uint64_t>(seed), source.adapter.get()});
    return model;
}

}  // namespace titanite
