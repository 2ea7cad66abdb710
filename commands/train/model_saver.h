// A run's result: OUT/model, and with LoRA OUT/adapter.
#pragma once

#include "commands/setup/model_source.h"
#include "commands/train/run_folder.h"
#include "core/batch_plan.h"
#include "model/io/save.h"

namespace titanite {

// Every rank makes one, and makes the same calls.
class ModelSaver {
public:
    // Reads now what will be saved beside the weights, since the folder may be edited or moved during the run.
    ModelSaver(const RunSettings& settings, const ModelSource& source, int64_t seed,
               const std::optional<Manifest>& resumed, const RunFolder& folder, const World& world);

    const ModelFiles& files() const { return saving_.files; }  // on rank 0

    void check_room() const;
    void note_batch(const BatchPlan& plan);  // the saved context must hold its samples

    struct Trained {
        Adapter adapter;
        std::optional<bool> needs_fp32;  // unknown if --save-dtype names a type
    };
    Trained measure(Model& model) const;

    // Returns the model's folder, whose name ends in `suffix`.
    fs::path save(Model& model, const Trained& trained, const std::string& suffix);

private:
    const RunSettings& settings_;
    const ModelSource& source_;
    const RunFolder& folder_;
    const World& world_;
    SaveSource saving_;
    std::string base_;  // as the adapter names it
    int64_t first_context_ = 0;
    int64_t context_ = 0;
};

}  // namespace titanite
