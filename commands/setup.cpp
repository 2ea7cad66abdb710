#include "commands/setup.h"

#include "commands/choose_tuning.h"
#include "commands/memory_check.h"
#include "commands/open_data.h"
#include "core/log.h"
#include "core/text.h"
#include "model/folder.h"
#include "model/micro_batch.h"
#include "model/weights.h"

namespace titanite {
namespace {

// `plan` stands for `train`.
bool is_training(const Options& options) {
    return options.command == Command::train || options.command == Command::plan;
}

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
    const bool training = is_training(options);
    ModelSpec spec{
        .config = ModelConfig::load(folder, training), .trained = training, .balance_weight = options.moe_balance_loss};
    if (spec.balance_weight > 0 && !spec.config.decoder.experts)
        throw InputError("--moe-balance-loss is for a model with experts, and this one has none");
    spec.expert_layout = usual_expert_layout(spec.config);
    if (spec.config.vision) spec.images = read_image_processor(options, folder, *spec.config.vision);
    spec.dtype = options.dtype == "bf16" ? DType::bf16 : DType::fp32;
    spec.tuning = choose_tuning(options, spec);
    return spec;
}

EncoderOptions encoder_options(const Options& options, const fs::path& folder, const ModelSpec& spec) {
    EncoderOptions encoder{
        .chat_format = options.chat_format.empty() ? remembered_chat_format(folder) : options.chat_format,
        .max_tokens = options.max_tokens.value_or(0),
        .vocabulary = spec.config.decoder.vocabulary,
        .images = spec.images,
        .video = {options.video_fps, options.video_max_frames, options.video_max_pixels,
                  options.video_markers == "nested"},
        .end_tokens = spec.config.end_tokens};
    if (const auto& vision = spec.config.vision) {
        encoder.image_token = vision->image_token;
        encoder.vision_start_token = vision->start_token;
        encoder.vision_end_token = vision->end_token;
    }
    return encoder;
}

int64_t choose_micro_tokens(const Options& options, const Machine& machine, const MemoryLimit& limit) {
    const int64_t wanted = wanted_micro_tokens(options, machine.layout, machine.device->backend());
    const int64_t fitting = fitting_micro_tokens(limit);
    if (wanted > fitting && options.micro_tokens)
        log::warning(fmt::format("--micro-tokens is lowered to {}, to fit in memory", fitting));
    return std::min(wanted, fitting);
}

// All that decides which samples a step has.
LoaderOptions order_of_samples(const Options& options) {
    const bool training = is_training(options);
    return {.batch_size = options.batch_size,
            .batches = options.steps,
            .epochs = options.steps ? std::nullopt : std::optional(options.epochs.value_or(1)),
            .shuffle_seed = training && !options.no_shuffle ? std::optional<uint64_t>(options.seed) : std::nullopt,
            .skip_bad_samples = options.bad_samples == "skip",
            .need_labels = training};
}

LoaderOptions loader_options(const Options& options, const ModelSpec& spec, const Machine& machine,
                             const MemoryLimit& limit, const World& world) {
    const Layout& layout = machine.layout;
    const int rank = world.rank();
    std::vector<int> readers;
    for (int other = 0; other < world.size(); other++) {
        if (layout.reads_data(other)) readers.push_back(other);
    }
    LoaderOptions loader = order_of_samples(options);
    loader.micro_tokens = choose_micro_tokens(options, machine, limit);
    loader.data_ranks = layout.data_ranks();
    loader.least_rounds = least_micro_batches(layout);
    loader.reader = static_cast<int>(std::find(readers.begin(), readers.end(), rank) - readers.begin());
    loader.readers = static_cast<int>(readers.size());
    loader.needs = [&spec, &layout, rank](const BatchPlan& plan, int micro_batch) {
        return samples_needed(spec.config, layout, rank, plan, micro_batch);
    };
    loader.all_gather = [&world](std::string_view mine) { return world.all_gather(mine); };
    return loader;
}

// "Qwen/Qwen3-VL-8B-Instruct" gives "qwen3-vl-8b".
std::string preset_like(std::string name) {
    for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    for (const std::string_view owner : {"qwen/", "meta-llama/"}) {
        if (name.starts_with(owner)) name.erase(0, owner.size());
    }
    for (const std::string_view kind : {"-instruct", "-thinking"}) {
        if (name.ends_with(kind)) name.resize(name.size() - kind.size());
    }
    return name;
}

LoaderOptions for_one_pass(LoaderOptions loader) {
    loader.batches.reset();
    loader.epochs = 1;
    loader.shuffle_seed.reset();
    loader.need_labels = false;
    return loader;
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
    if (!planning || !spec.config.decoder.experts || options.from_scratch()) return;
    try {  // how the experts are stored decides which tensors --replicate and --replicate-below take
        spec.expert_layout = Checkpoint(folder).expert_layout(spec.config);
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a plan needs no weights
    }
}

ModelSource::ModelSource(const Options& options)
    : ModelFolder(options), encoder(folder, encoder_options(options, folder, spec)) {
    if (options.command == Command::inspect || options.command == Command::prepare || options.from_scratch()) return;
    checkpoint = std::make_unique<Checkpoint>(folder);
    spec.expert_layout = checkpoint->expert_layout(spec.config);
    check_tensors(spec, *checkpoint);
    if (spec.expert_layout == ExpertLayout::fused_transposed && !transformers_can_transpose(spec.config.decoder)) {
        log::warning("this checkpoint stores square expert matrices as (in, out), which transformers 5 misreads");
    }
}

std::unique_ptr<Model> build_model(const Options& options, const ModelSource& source, Mesh& mesh) {
    auto model = std::make_unique<Model>(source.spec, mesh);
    load_weights(*model, {source.checkpoint.get(), static_cast<uint64_t>(options.seed)});
    return model;
}

SaveSource prepare_saving(const Options& options, const ModelSource& source, const LrSchedule& schedule,
                          const World& world) {
    SaveSource saving{{}, source.checkpoint ? source.checkpoint->types() : TensorTypes(), options.save_dtype};
    saving.first = {source.checkpoint.get(), static_cast<uint64_t>(options.seed)};
    if (world.rank() != 0) return saving;
    saving.files = read_model_files(source.folder);
    if (source.encoder.videos()) source.encoder.videos()->save_flags(saving.files);
    if (!options.chat_format.empty()) {
        remember_chat_format(saving.files, options.chat_format);
        log::warning("titanite will remember --chat-format, but other programs go by the saved model's chat template");
    }
    // Adam moves a weight by about lr a step, and near a typical weight bf16's values are 1e-4 or more apart.
    const bool rounds =
        source.checkpoint && options.save_dtype.empty() && source.spec.config.stored_dtype == "bfloat16";
    if (rounds && schedule.peak * static_cast<double>(schedule.steps) < 1e-3) {
        log::warning(
            "saving in bf16, like the input, will round away much of so small an update; pass --save-dtype fp32");
    }
    return saving;
}

Batch read_batch(const Options& options, const ModelFolder& model, int64_t step) {
    const Encoder encoder(model.folder, encoder_options(options, model.folder, model.spec));
    const Dataset dataset = open_dataset(options, encoder);
    const SampleReader reader(dataset, encoder, {});
    LoaderOptions alone = order_of_samples(options);
    alone.needs = [](const BatchPlan& plan, int micro_batch) {
        std::vector<std::pair<int, SampleParts>> list;
        for (const int sample : plan.packs[0][micro_batch].samples) {
            SampleParts& parts = list.emplace_back(sample, SampleParts()).second;
            for (int64_t image = 0; image < std::ssize(plan.samples[sample].images); image++)
                parts.skipped_images.insert(image);
        }
        return list;
    };
    alone.all_gather = [](std::string_view mine) { return std::vector{std::string(mine)}; };
    Loader loader(reader, std::move(alone));
    for (int64_t taken = 0;; taken++) {
        std::optional<Batch> batch = loader.next();
        if (!batch) throw InputError("--graph-step {} is beyond the run's {}", step, count_of(taken, "step"));
        if (taken + 1 == step) return std::move(*batch);
    }
}

DataFeed::DataFeed(const Options& options, const ModelSource& source, const Machine& machine, const World& world)
    : dataset(open_dataset(options, source.encoder, world, machine.layout.reads_data(world.rank()))),
      limit(agree_on_memory_limit(options, source.spec, machine, world)),
      reader(dataset, source.encoder, limit),
      loader(reader, loader_options(options, source.spec, machine, limit, world)) {
    loader.check_opening_samples();
}

DataFeed::DataFeed(Dataset other, const ModelSource& source, const DataFeed& training)
    : dataset(std::move(other)),
      limit(training.limit),
      reader(dataset, source.encoder, limit),
      loader(reader, for_one_pass(training.loader.options())) {}

void DataFeed::report() const {
    const DataTally& tally = loader.tally();
    if (tally.cut > 0) log::warning(fmt::format("--max-tokens cut {}", count_of(tally.cut, "sample")));
    if (!tally.skipped.empty())
        log::warning(fmt::format("skipped {}", count_of(std::ssize(tally.skipped), "bad sample")));
    if (tally.unlabelled > 0)
        log::warning(fmt::format("{} had no supervised token", count_of(tally.unlabelled, "sample")));
    if (tally.unlabelled_batches > 0) {
        log::warning(fmt::format("batches left out for having no supervised token: {}", tally.unlabelled_batches));
    }
}

}  // namespace titanite
