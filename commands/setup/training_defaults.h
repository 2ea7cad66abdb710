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
    if (model.loss.takes_pairs()) return model.tuning.has_lora() ? 1e-5 : 1e-6;  // more soon spoils both answers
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

inline OptimizerOptions choose_optimizer(const OptimizerSettings& asked, OptimizerKind kind, bool from_scratch) {
    const OptimizerOptions usual;
    const bool decays = from_scratch && kind != OptimizerKind::adagrad;  // whose decay would swamp the gradient
    return {.kind = kind,
            .beta1 = asked.beta1,
            .beta2 = asked.beta2.value_or(from_scratch ? 0.95 : usual.beta2),
            .eps = asked.adam_eps,
            .muon_momentum = asked.muon_momentum.value_or(usual.muon_momentum),
            .adagrad_eps = asked.adagrad_eps.value_or(usual.adagrad_eps),
            .weight_decay = asked.weight_decay.value_or(decays ? 0.1 : 0),
            .clip = asked.grad_clip.value_or(1)};
}

// For config.toml and checkpoints.
inline void note_optimizer(const OptimizerOptions& chosen, OptimizerSettings& settings) {
    if (chosen.kind != OptimizerKind::adagrad) settings.beta2 = chosen.beta2;
    settings.grad_clip = chosen.clip;
    settings.weight_decay = chosen.weight_decay;
    if (chosen.kind == OptimizerKind::muon) settings.muon_momentum = chosen.muon_momentum;
    if (chosen.kind == OptimizerKind::adagrad) settings.adagrad_eps = chosen.adagrad_eps;
}

inline std::string describe(const OptimizerOptions& options) {
    std::string rule = fmt::format("AdamW: betas {} and {}", options.beta1, options.beta2);
    if (options.kind == OptimizerKind::muon)
        rule = fmt::format("Muon: momentum {}; for the rest, {}", options.muon_momentum, rule);
    if (options.kind == OptimizerKind::adagrad) rule = fmt::format("Adagrad: eps {}", options.adagrad_eps);
    return fmt::format("{}, weight decay {}, clipping at {}", rule, options.weight_decay, options.clip);
}

}  // namespace titanite
