// The training settings that the user left open. Fine-tuning and training from scratch want different ones.
#pragma once

#include <algorithm>

#include "commands/flags/options.h"
#include "core/error.h"
#include "core/extent.h"
#include "parallel/optim/lr_schedule.h"

namespace titanite {

// Fills in `options`, so that they can be shown and saved, and returns their schedule.
inline LrSchedule apply_training_defaults(Options& options, int64_t model_width, int64_t samples) {
    const bool scratch = options.from_scratch();
    if (!options.steps) options.epochs = options.epochs.value_or(1);
    const int64_t steps = options.steps ? *options.steps : divide_up(*options.epochs * samples, options.batch_size);
    // Wider models need lower rates. This is close to what the GPT-3 paper used from 768 to 4,096.
    options.lr = options.lr.value_or(scratch              ? std::min(1e-3, 0.5 / static_cast<double>(model_width))
                                     : options.has_lora() ? 1e-4
                                                          : 1e-5);
    options.warmup_steps = options.warmup_steps.value_or(steps * (scratch ? 5 : 3) / 100);
    if (options.evaluates()) options.eval_every = options.eval_every.value_or(divide_up(steps, 10));
    options.beta2 = options.beta2.value_or(scratch ? 0.95 : 0.999);
    options.weight_decay = options.weight_decay.value_or(scratch ? 0.1 : 0);
    if (options.min_lr > *options.lr) throw InputError("--min-lr {} is above --lr {}", options.min_lr, *options.lr);
    return {options.lr_schedule,   *options.lr,
            options.min_lr,        steps,
            *options.warmup_steps, options.decay_steps.value_or(divide_up(steps, 5))};
}

}  // namespace titanite
