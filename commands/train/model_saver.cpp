#include "commands/train/model_saver.h"

#include "commands/train/room.h"
#include "core/log.h"
#include "core/publish.h"
#include "model/io/serving_files.h"

namespace titanite {

ModelSaver::ModelSaver(const RunSettings& settings, const ModelSource& source, int64_t seed,
                       const std::optional<Manifest>& resumed, const RunFolder& folder, const World& world)
    : settings_(settings), source_(source), folder_(folder), world_(world) {
    if (settings.save_dtype) saving_.dtype = name_of(*settings.save_dtype);
    saving_.first = {source.hf_weights.get(), static_cast<uint64_t>(seed)};
    if (source.hf_weights) {
        saving_.types = source.hf_weights->types();
        base_ = fs::exists(source.name) ? fs::canonical(source.folder).string() : source.name;
    }
    if (world.rank() != 0) return;
    if (source.hf_weights) saving_.carried = read_carried(source.spec.config, *source.hf_weights);
    saving_.files = files_for_serving(source.folder, source.spec.config, source.encoder);
    first_context_ = context_length(saving_.files.at("config.json"));
    context_ =
        resumed ? std::max(first_context_, context_length(read_file(resumed->folder / "config.json"))) : first_context_;
    extend_context(saving_.files, context_);
}

void ModelSaver::check_room() const {
    if (world_.rank() != 0) return;
    const auto lack_for = [&](const std::string& dtype) {
        return lack_of_room(
            settings_.out,
            weight_file_sizes(source_.spec, {.types = saving_.types, .dtype = dtype, .carried = saving_.carried}));
    };
    const std::string lack = lack_for(saving_.dtype.empty() ? "fp32" : saving_.dtype);
    if (lack.empty()) return;
    throw InputError("--out {}: the trained model may need {}. Make room, or choose another folder{}", settings_.out,
                     lack, lack_for("bf16").empty() ? " or --save-dtype bf16" : "");
}

void ModelSaver::note_batch(const BatchPlan& plan) {
    for (const SampleShape& sample : plan.samples) {
        if (world_.rank() != 0 || sample.tokens <= context_) continue;
        if (context_ == first_context_) {
            log::note(fmt::format("a sample has {} tokens and the model's context {}, so the saved model's is longer",
                                  sample.tokens, context_));
        }
        extend_context(saving_.files, context_ = sample.tokens);
    }
}

ModelSaver::Trained ModelSaver::measure(Model& model) const {
    Trained trained{gather_adapter(model, world_)};
    if (saving_.dtype.empty()) trained.needs_fp32 = needs_fp32(model, world_, saving_, trained.adapter);
    return trained;
}

// The adapter comes first, since it needs little room and nothing of the input.
fs::path ModelSaver::save(Model& model, const Trained& trained, const std::string& suffix) {
    const fs::path out = settings_.out;
    if (!source_.spec.tuning.adapted.empty()) {
        folder_.replace("adapter" + suffix, [&](const fs::path& folder) {
            world_.together([&] {
                if (world_.rank() != 0) return;
                write_whole(folder, [&](const fs::path& partial) { trained.adapter.write(partial, base_); });
            });
        });
    }
    SaveSource saving = saving_;
    if (trained.needs_fp32 == true) saving.dtype = "fp32";
    folder_.replace("model" + suffix,
                    [&](const fs::path& folder) { save_model(model, world_, saving, trained.adapter, folder); });
    if (trained.needs_fp32 == true)
        log::note("the model is saved in fp32, since 16 bits could round away part of what was learned");
    return out / ("model" + suffix);
}

}  // namespace titanite
