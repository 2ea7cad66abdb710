#include "commands/setup.h"

#include "commands/open_data.h"
#include "core/log.h"
#include "core/text.h"
#include "model/folder.h"
#include "model/memory.h"
#include "model/micro_batch.h"
#include "model/weights.h"

namespace titanite {
namespace {

// More would cost memory, and gain no speed. A GPU needs enough to hide the gathering of weights behind its products.
int64_t usual_micro_tokens(Backend backend) { return backend == Backend::cuda ? 16384 : 2048; }

ImageProcessor read_image_processor(const Options& options, const fs::path& folder, const VisionConfig& vision) {
    // From scratch a config is enough. The limits are then the published ones: 64 to 16,384 tokens an image.
    const int64_t token_area = vision.patch * vision.merge * vision.patch * vision.merge;
    const ImageProcessor usual{vision.patch, vision.merge, vision.frames, 64 * token_area, 16384 * token_area};
    const ImageProcessor images = ImageProcessor::load(folder, {options.min_pixels, options.max_pixels},
                                                       options.from_scratch() ? std::optional(usual) : std::nullopt);
    if (images.patch != vision.patch || images.merge != vision.merge || images.frames != vision.frames) {
        throw InputError(
            "{}: patch_size, merge_size and temporal_patch_size are {}, {} and {} in the image processor's file, but "
            "{}, {} and {} in config.json; make them agree",
            folder.string(), images.patch, images.merge, images.frames, vision.patch, vision.merge, vision.frames);
    }
    return images;
}

ModelSpec read_spec(const Options& options, const fs::path& folder) {
    const bool training = options.command == Command::train;
    ModelSpec spec{
        .config = ModelConfig::load(folder, training), .trained = training, .balance_weight = options.moe_balance_loss};
    if (spec.balance_weight > 0 && !spec.config.decoder.experts)
        throw InputError("--moe-balance-loss is for a model with experts, and this one has none");
    spec.expert_layout = usual_expert_layout(spec.config);
    if (spec.config.vision) spec.images = read_image_processor(options, folder, *spec.config.vision);
    spec.dtype = options.dtype == "bf16" ? DType::bf16 : DType::fp32;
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
    const int64_t wanted =
        options.micro_tokens.value_or(usual_micro_tokens(machine.device->backend()) * machine.layout.sharing_ranks());
    const auto fitting = std::max<int64_t>(1, static_cast<double>(limit.tokens) / (1 + limit.image_weight));
    if (wanted > fitting && options.micro_tokens)
        log::warning(fmt::format("--micro-tokens is lowered to {}, to fit in memory", fitting));
    return std::min(wanted, fitting);
}

// What fits on every rank, so that all come to the same plan.
MemoryLimit agree_on_memory_limit(const ModelSpec& spec, const Mesh& mesh, int64_t batch_size, const World& world) {
    MemoryLimit least;
    double image_tokens = std::numeric_limits<double>::infinity();
    for (const MemoryLimit& limit : world.all_gather_values(find_memory_limit(spec, mesh, batch_size))) {
        least.tokens = std::min(least.tokens, limit.tokens);
        image_tokens = std::min(image_tokens, static_cast<double>(limit.tokens) / (1 + limit.image_weight));
    }
    least.image_weight = static_cast<double>(least.tokens) / image_tokens - 1;
    return least;
}

LoaderOptions loader_options(const Options& options, const ModelSpec& spec, const Machine& machine,
                             const MemoryLimit& limit, const World& world) {
    const bool training = options.command == Command::train;
    const Layout& layout = machine.layout;
    const int stages = layout.pipeline.stages;
    const int rank = world.rank();
    std::vector<int> readers;
    for (int other = 0; other < world.size(); other++) {
        if (layout.reads_data(other)) readers.push_back(other);
    }
    return {.batch_size = options.batch_size,
            .micro_tokens = choose_micro_tokens(options, machine, limit),
            .batches = options.steps,
            .epochs = options.steps ? std::nullopt : std::optional(options.epochs.value_or(1)),
            .shuffle_seed = training && !options.no_shuffle ? std::optional<uint64_t>(options.seed) : std::nullopt,
            .skip_bad_samples = options.bad_samples == "skip",
            .need_labels = training,
            .data_ranks = layout.data_ranks(),
            .least_rounds = stages > 1 ? 4 * stages : 1,  // a pipeline idles while it fills and drains
            .reader = static_cast<int>(std::find(readers.begin(), readers.end(), rank) - readers.begin()),
            .readers = static_cast<int>(readers.size()),
            .needs = [&spec, &layout, rank](
                         const BatchPlan& plan,
                         int micro_batch) { return samples_needed(spec.config, layout, rank, plan, micro_batch); },
            .all_gather = [&world](std::string_view mine) { return world.all_gather(mine); }};
}

}  // namespace

ModelSource::ModelSource(const Options& options)
    : folder(find_model_folder(options.model)),
      spec(read_spec(options, folder)),
      encoder(folder, encoder_options(options, folder, spec)) {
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
    if (source.checkpoint) {
        load_weights(*model, *source.checkpoint);
    } else {
        randomize_weights(*model, options.seed);
    }
    return model;
}

SaveSource prepare_saving(const Options& options, const ModelSource& source, const LrSchedule& schedule,
                          const World& world) {
    SaveSource saving{{}, source.checkpoint ? source.checkpoint->types() : TensorTypes(), options.save_dtype};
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

DataFeed::DataFeed(const Options& options, const ModelSource& source, const Machine& machine, const World& world)
    : dataset(open_dataset(options, source.encoder, world, machine.layout.reads_data(world.rank()))),
      limit(agree_on_memory_limit(source.spec, machine.mesh, options.batch_size, world)),
      reader(dataset, source.encoder, limit),
      loader(reader, loader_options(options, source.spec, machine, limit, world)) {
    loader.check_opening_samples();
}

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
