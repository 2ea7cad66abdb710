// DPO's reference model, as its scores of the pairs. They are worked out ahead, so no second model takes memory.
//
// Whenever a run starts, also to resume, the device first holds the starting weights, and a checkpoint is loaded only
// afterwards. In between, every pair to come is scored. A score is found by a hash of the pair's tokens and pictures.
// So more steps, a corrected line or another --max-tokens get scores of their own, from the same model. The run's file
// of scores only saves time: what it lacks is worked out again.
#pragma once

#include <unordered_map>

#include "data/loader.h"
#include "model/io/manifest.h"
#include "model/model.h"
#include "parallel/comm/world.h"

namespace titanite {

// Every rank makes one, makes the same calls, and has all the scores.
class ReferenceScores {
public:
    explicit ReferenceScores(const World& world) : world_(&world) {}

    // Takes the scores in a run's folder if they are of this run's starting model, and adds new ones there.
    void keep_in(const fs::path& out, const Manifest& run);

    // Scores what `loader` will give, with a loader of its own, in the same batches. `resumed` is where that will
    // start. Once `must_stop` holds on any rank, it ends after the batch at hand.
    void score(Model& reference, const SampleReader& reader, const Loader& loader, const Manifest* resumed = nullptr,
               const std::function<bool()>& must_stop = {});

    // Does nothing unless the samples are pairs. An InputError if one has no score.
    void attach(BatchPlan& plan) const;

private:
    struct Entry {
        uint64_t content;
        PairScore score;
    };
    using Table = std::unordered_map<uint64_t, PairScore>;

    static bool has_all(const Table& table, const BatchPlan& plan);
    std::vector<Entry> read_entries(const fs::path& path, const std::string& heading);
    std::vector<Entry> share(const std::vector<Entry>& mine);  // returns those that are new
    int64_t score_batch(Model& reference, const Batch& batch);

    const World* world_;
    Table table_;
    std::optional<File> file_;  // on rank 0
};

}  // namespace titanite
