// The training settings that the user left open. Fine-tuning and training from scratch want different ones.
#pragma once

#include <algorithm>

#include "commands/flags/settings.h"
#include "core/error.h"
#include "core/extent.h"
#include "parallel/optim/optimizer.h"

namespace titanite {

// Wider models need lower rates. From scratch this is close to what the GPT-3 paper used from 768 to 4,096.
inline double usual_lr(const ModelSettings& model, int64_t width) {
    if (model.from_scratch) return std::min(1e-3, 0.5 / static_cast<double>(width));
    return model.tuning.has_lora() ? 1e-4 : 1e-5;
}

inline LrSchedule choose_schedule(const ScheduleSettings& asked, const ModelSettings& model, int64_t width,
                                  int64_t samples, int64_t batch_size) {
    const int64_t steps = asked.steps.value_or(divide_up(asked.epochs.value_or(1) * samples, batch_size));
    const double lr = asked.lr.value_or(usual_lr(model, width));
    if (asked.min_lr > lr) throw InputError("--min-lr {} is above --lr {}", asked.min_lr, lr);
    return {.shape = asked.shape,
            .peak = lr,
            .floor = asked.min_lr,
            .steps = steps,
            .warmup_steps = asked.warmup_steps.value_or(steps * (model.from_scratch ? 5 : 3) / 100),
            .decay_steps = asked.decay_steps.value_or(divide_up(steps, 5))};
}

inline AdamSettings choose_optimizer(const OptimizerSettings& asked, bool from_scratch) {
    return {.beta1 = asked.beta1,
            .beta2 = asked.beta2.value_or(from_scratch ? 0.95 : 0.999),
            .eps = asked.adam_eps,
            .weight_decay = asked.weight_decay.value_or(from_scratch ? 0.1 : 0),
            .clip = asked.grad_clip};
}

}  // namespace titanite
