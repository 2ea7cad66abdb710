// What makes a run the same run, and what a resumed one takes over from its checkpoint.
#pragma once

#include "commands/setup/data_feed.h"
#include "commands/train/seen_samples.h"
#include "model/io/manifest.h"
#include "parallel/optim/lr_schedule.h"

namespace titanite {

// The line of Manifest::fixed that a run from scratch lacks.
inline const std::string weights_line = "model weights";

// The line of Manifest::free with the least recomputation that any of the run's steps gets.
inline const std::string recompute_line = "--recompute";

// `--dtype auto` gives way to the type that the run has had, on whatever device it goes on.
Options keeping_dtype(Options options, const std::optional<Manifest>& resumed);

// What a run with `--recompute auto` goes on with. A step that no longer fits so, as on fewer ranks, gets more.
Recompute recompute_of(const Manifest& resumed);

// Of the modules that `tuning` adapts.
void read_lora_sizes(const Manifest& run, Tuning& tuning);

// As apply_training_defaults, but a resumed run keeps its warm-up, and must not already be past its end.
LrSchedule choose_schedule(Options& options, const ModelSource& source, int64_t samples,
                           const std::optional<Manifest>& resumed);

// What all of a run's manifests say; only rank 0 gets it. Every rank must call this.
// An InputError says what differs if `resumed` is not of this run.
Manifest describe_run(Options options, const ModelSource& source, const DataFeed& data, const SeenSamples& seen,
                      const World& world, const std::optional<Manifest>& resumed);

}  // namespace titanite
