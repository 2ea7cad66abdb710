#include "commands/setup/model_source.h"

#include "commands/setup/choose_tuning.h"
#include "commands/setup/data_flags.h"
#include "core/log.h"
#include "core/text.h"
#include "model/io/folder.h"
#include "model/io/weights.h"
#include "model/memory.h"

namespace titanite {
namespace {

ImageProcessor read_image_processor(const Options& options, const fs::path& folder, const VisionConfig& vision) {
    // From scratch a config is enough. The limits are then the published ones: 64 to 16,384 tokens an image.
    const int64_t token_area = vision.patch * vision.merge * vision.patch * vision.merge;
    const ImageProcessor usual{vision.patch, vision.merge, vision.frames, 64 * token_area, 16384 * token_area};
    const bool optional = options.from_scratch() || options.command == Command::plan;
    const ImageProcessor images = ImageProcessor::load(folder, {options.min_pixels, options.max_pixels},
                                                       optional ? std::optional(usual) : std::nullopt);
    if (images.patch != vision.patch || images.merge != vision.merge || images.frames != vision.frames) {
        throw InputError(
            "{}: patch_size, merge_size and temporal_patch_size are {}, {} and {} in the image processor's file, but "
            "{}, {} and {} in config.json; make them agree",
            folder.string(), images.patch, images.merge, images.frames, vision.patch, vision.merge, vision.frames);
    }
    return images;
}

ModelSpec read_spec(const Options& options, const fs::path& folder) {
    const bool training = options.trains();
    ModelSpec spec{
        .config = ModelConfig::load(folder, training), .trained = training, .balance_weight = options.moe_balance_loss};
    if (spec.balance_weight > 0 && !spec.config.decoder.experts)
        throw InputError("--moe-balance-loss is for a model with experts, and this one has none");
    spec.expert_layout = usual_expert_layout(spec.config);
    if (spec.config.vision) spec.images = read_image_processor(options, folder, *spec.config.vision);
    spec.dtype = options.dtype == "bf16" ? DType::bf16 : DType::fp32;
    if (options.fp8 && spec.dtype != DType::bf16)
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

ModelFolder::ModelFolder(const Options& options) {
    const bool planning = options.command == Command::plan;
    try {
        folder = find_model_folder(options.model);
    } catch (const InputError&) {
        // A published model need not be downloaded for a plan, unless its tokenizer is to read data.
        const std::string name = options.data.empty() ? preset_like(options.model) : options.model;
        if (!planning || !is_preset(name)) throw;
        folder = preset.emplace(name).path();
    }
    spec = read_spec(options, folder);
    if (!options.adapter_folder.empty()) adapter = std::make_unique<PeftAdapter>(options.adapter_folder, spec);
    spec.tuning = choose_tuning(options, spec, adapter.get());
    spec.tuning.fp8 = options.fp8;
    if (spec.tuning.unties) spec.config.decoder.tied = false;
    if (!planning || !spec.config.decoder.experts || options.from_scratch()) return;
    try {  // how the experts are stored decides which tensors --replicate and --replicate-below take
        spec.expert_layout = Checkpoint(folder).expert_layout(spec.config);
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a plan needs no weights
    }
}

Encoder ModelFolder::make_encoder(const Options& options) const {
    const KeptFlags kept = KeptFlags::read(folder);
    EncoderOptions encoder{
        .chat_format =
            options.chat_format.empty() && options.chat_template.empty() ? kept.chat_format : options.chat_format,
        .chat_template = options.chat_template,
        .template_variables = Json::parse(kept.template_variables),
        .train_on = parse_train_on(options.train_on),
        .max_tokens = options.max_tokens.value_or(0),
        .vocabulary = spec.config.decoder.vocabulary,
        .images = spec.images,
        .video = {options.video_fps ? options.video_fps : kept.video_fps, options.video_max_frames,
                  options.video_max_pixels,
                  (options.video_markers.empty() ? kept.video_markers : options.video_markers) != "flat"},
        .end_tokens = spec.config.end_tokens};
    if (const auto& vision = spec.config.vision) {
        encoder.image_token = vision->image_token;
        encoder.vision_start_token = vision->start_token;
        encoder.vision_end_token = vision->end_token;
    }
    const Json given = parse_template_variables(options.template_variables);
    encoder.template_variables.update(given);
    Encoder made(folder, std::move(encoder));
    for (const auto& [name, value] : given.items()) {
        if (made.takes_chats() && !made.template_reads(name))
            log::note(fmt::format("--template-var {} has no effect, since the chat template does not read it", name));
    }
    return made;
}

ModelSource::ModelSource(const Options& options) : ModelFolder(options), encoder(make_encoder(options)) {
    if (options.command == Command::inspect || options.command == Command::prepare || options.from_scratch()) return;
    std::error_code absent;
    if (fs::exists(folder / "adapter_config.json") && !fs::equivalent(folder, options.adapter_folder, absent)) {
        throw InputError(
            "{}: there is an adapter beside the weights, which transformers would apply. Give this folder as --adapter "
            "too, give a merged model such as a run's OUT/model, or move adapter_config.json away to use the weights "
            "without it",
            folder.string());
    }
    checkpoint = std::make_unique<Checkpoint>(folder);
    spec.expert_layout = checkpoint->expert_layout(spec.config);
    check_tensors(spec, *checkpoint, adapter.get());
}

std::unique_ptr<Model> build_model(const Options& options, const ModelSource& source, Mesh& mesh) {
    if (mesh.offload() != Offload::none)
        mesh.device().host().reserve(DryRun(source.spec, mesh.layout(), mesh.rank(), {Backend::cuda}).host_bytes());
    auto model = std::make_unique<Model>(source.spec, mesh);
    load_weights(*model, {source.checkpoint.get(), static_cast<uint64_t>(options.seed), source.adapter.get()});
    return model;
}

}  // namespace titanite
