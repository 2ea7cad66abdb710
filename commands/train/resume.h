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
std::optional<DType> dtype_of(const Manifest& resumed);

// What a run with `--recompute auto` goes on with. A step that no longer fits so, as on fewer ranks, gets more.
Recompute recompute_of(const Manifest& resumed);

// Of the modules that `tuning` adapts.
void read_lora_sizes(const Manifest& run, Tuning& tuning);

// As choose_schedule(), but a resumed run keeps its warm-up, and must not already be past its end.
LrSchedule resume_schedule(LrSchedule schedule, const ScheduleSettings& asked, const Manifest& resumed, int64_t samples,
                           int64_t batch_size);

// What all of a run's manifests say; only rank 0 gets it. Every rank must call this.
// An InputError says what differs if `resumed` is not of this run.
Manifest describe_run(Settings settings, const ModelSource& source, const DataFeed& data, const SeenSamples& seen,
                      const World& world, const std::optional<Manifest>& resumed);

}  // namespace titanite
