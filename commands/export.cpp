// titanite export: a training checkpoint as a Hugging Face folder. The weights pass through in small chunks.
#include "commands/commands.h"
#include "commands/train/resume.h"
#include "commands/train/run_folder.h"
#include "core/log.h"
#include "core/publish.h"
#include "model/io/save.h"
#include "model/io/serving_files.h"
#include "model/io/shards.h"
#include "model/io/weights.h"

namespace titanite {
namespace {

// A run's folder stands for its newest checkpoint.
fs::path find_checkpoint(const fs::path& given) {
    std::error_code unreadable;
    if (fs::exists(given / manifest_file, unreadable)) return given;
    if (const std::vector<int64_t> steps = checkpoint_steps(given); !steps.empty())
        return checkpoint_path(given, steps[0]);
    throw InputError("--checkpoint {}: there is no {} here; give a folder such as OUT/checkpoints/step-100",
                     given.string(), manifest_file);
}

Manifest read_whole(const fs::path& folder) {
    try {
        Manifest manifest = Manifest::read(folder);
        for (const FileRecord& file : manifest.all_files()) file.verify(folder);
        return manifest;
    } catch (const DamageError& error) {
        throw InputError("{}\nThis checkpoint is damaged; copy it again, or export an earlier one", error.what());
    }
}

// Where the tensors that were not trained are. Null for a run from scratch, whose seed gives them.
std::unique_ptr<HfWeights> open_base(const ExportSettings& settings, const Manifest& manifest) {
    if (!manifest.fixed.contains(weights_line)) return nullptr;
    const fs::path folder =
        settings.model.empty() ? fs::path(manifest.model_folder) : find_model_folder(settings.model);
    auto base = fs::is_directory(folder) ? std::make_unique<HfWeights>(folder) : nullptr;
    if (base && manifest.fixed.at(weights_line).ends_with(base->fingerprint())) return base;
    throw InputError(
        "{}: {}, but the tensors that the run did not train come from there. Pass the run's model as --model",
        folder.string(), base ? "these are not the weights that the run began with" : "there is no such folder");
}

// A checkpoint has its run's flags written into its files, so this changes only one that lacks what servers need.
ModelFiles files_to_save(const Manifest& manifest) {
    ModelSettings run{.name = manifest.folder};
    const Manifest::Lines& lines = manifest.free;
    if (lines.contains("--video-markers")) run.encoding.nested_video_markers = lines.at("--video-markers") != "flat";
    if (lines.contains("--video-fps")) run.encoding.video_fps = std::stod(lines.at("--video-fps"));
    const ModelFolder model(run, Command::export_model);
    return files_for_serving(manifest.folder, model.spec.config, model.make_encoder(run.encoding));
}

// What the run trained shows in its shards.
Tuning find_tuning(const ModelSpec& spec, const Manifest& manifest, const StateReader& shards) {
    Tuning tuning;
    for (const TensorSlice& tensor : all_tensors(spec)) {
        tuning.frozen[static_cast<int>(part_of(tensor.name))] =
            manifest.fixed.contains("--freeze") && !shards.has(tensor.name);
        if (shards.has(lora_a(lora_module_of(tensor.name)))) tuning.adapted.insert(lora_module_of(tensor.name));
        if (manifest.fixed.contains("--unfreeze") && shards.has(tensor.name))
            tuning.unfrozen.insert(whole_tensor_of(tensor.name));
    }
    if (!tuning.adapted.empty()) read_lora_sizes(manifest, tuning);
    return tuning;
}

// An empty folder may be a mount point, which cannot be replaced.
void write_out(const fs::path& out, const std::function<void(const fs::path&)>& write) {
    if (!fs::exists(out)) {
        const fs::path folder = fs::absolute(out / "").lexically_normal().parent_path();
        fs::remove(create_out_folder(folder));  // this makes its parents, or says why it cannot
        return write_whole(folder, write);
    }
    try {
        write(out);
    } catch (...) {
        for (const fs::directory_entry& written : fs::directory_iterator(out)) fs::remove_all(written);
        throw;
    }
}

}  // namespace

void run_export(const ExportSettings& settings) {
    if (fs::exists(settings.out) && !(fs::is_directory(settings.out) && fs::is_empty(settings.out)))
        throw InputError("--out {} already holds files; choose a new folder", settings.out);
    const Manifest manifest = read_whole(find_checkpoint(settings.checkpoint));
    StateReader shards(manifest);
    const auto read = [&](const Chunk& chunk, std::span<float> values) { shards.read(chunk, master_weights, values); };
    ModelSpec spec{.config = ModelConfig::load(manifest.folder, false), .expert_layout = manifest.expert_layout};
    spec.tuning = find_tuning(spec, manifest, shards);
    if (settings.adapter) {
        if (spec.tuning.adapted.empty())
            throw InputError("--adapter: {} is of a run without --lora-rank", manifest.folder.string());
        write_out(settings.out, [&](const fs::path& folder) {
            read_adapter(spec, read).write(folder, manifest.fixed.contains(weights_line) ? manifest.model_folder : "");
        });
        return log::note(fmt::format("the adapter after step {} is in {}", manifest.step, settings.out));
    }

    SaveSource source{files_to_save(manifest), manifest.types};
    if (settings.save_dtype && *settings.save_dtype) source.dtype = name_of(**settings.save_dtype);
    if (!settings.save_dtype && manifest.free.contains("--save-dtype")) source.dtype = manifest.free.at("--save-dtype");
    if (source.dtype == "auto") source.dtype.clear();
    std::unique_ptr<HfWeights> base;
    try {
        base = open_base(settings, manifest);
    } catch (const InputError&) {
        if (!std::ranges::all_of(all_tensors(spec),
                                 [&](const TensorSlice& slice) { return spec.tuning.trains(slice.name); }))
            throw;
    }
    if (base) {
        source.carried = read_carried(spec.config, *base);
    } else if (std::ranges::any_of(manifest.types,
                                   [&](const auto& type) { return is_carried(spec.config, type.first); })) {
        log::warning(
            "the tensors for multi-token prediction are left out; to keep them, pass the run's model as --model");
    }
    source.first = {base.get(), std::stoull(manifest.fixed.at("--seed"))};
    const Adapter adapter = read_adapter(spec, read);
    if (source.dtype.empty() &&
        (manifest.needs_fp32 ? *manifest.needs_fp32 : needs_fp32(spec, source, adapter, read))) {
        source.dtype = "fp32";
        log::note("the model is saved in fp32, since 16 bits could round away part of what was learned");
    }
    write_out(settings.out, [&](const fs::path& folder) { write_model(spec, source, adapter, folder, read); });
    log::note(fmt::format("the model after step {} is in {}", manifest.step, settings.out));
}

}  // namespace titanite
