#include "model/memory.h"

#include <cmath>

#include "model/recommender/recommender.h"
#include "model/step.h"

namespace titanite {
namespace {

constexpr int64_t fewest_tokens = 16;
constexpr int64_t most_tokens = 1 << 22;

// The largest n up to most_tokens, within about 3%, for which `fits` holds; 0 if there is none.
template <class Fits>
int64_t largest_that(const Fits& fits) {
    int64_t low = 0;
    int64_t high = most_tokens + 1;
    while (high - low > std::max<int64_t>(1, low / 32)) {
        const auto middle = std::max(low + 1, static_cast<int64_t>(std::sqrt(std::max<int64_t>(low, 1) * high)));
        (fits(middle) ? low : high) = middle;
    }
    return low;
}

// A pipeline holds several micro-batches at once. Only GPipe ever holds more than this many.
int64_t usual_in_flight(const Layout& layout) {
    const int ahead = layout.works_ahead(Tower::embedding) || layout.works_ahead(Tower::vision) ? 1 : 0;
    return ahead + (layout.pipeline.chunks() == 1 ? 1 : 2 * layout.pipeline.stages);
}

}  // namespace

DryRun::DryRun(const ModelSpec& spec, const Layout& layout, int rank, const Imitation& imitation)
    : device_(Device::null(imitation.backend)),
      mesh_(*device_, layout, rank, imitate(imitation.transport)),
      model_(spec, mesh_) {
    device_->supposed_skew = imitation.skew;
    parameters().gather_replicated();  // as loading the weights does
    optimizer_.emplace(parameters(), OptimizerOptions{spec.tuning.optimizer});
}

Footprint DryRun::step(const BatchPlan& plan, std::span<const PackedSamples> micro_batches) {
    const Arena& arena = device_->arena();
    Footprint footprint{.kept_elements = parameters().kept_elements(), .host = host_bytes()};
    const auto on_device = [&](const Tensor& tensor) {
        return tensor && !device_->host().holds(tensor) ? tensor.allocation().bytes : 0;
    };
    const int64_t between_steps = arena.used();
    parameters().hold_gradients();
    int64_t own_weights = 0;
    for (const ParamBuffer& buffer : parameters().buffers()) {
        own_weights += on_device(buffer.own().weights);
        footprint.gradients += on_device(buffer.own().gradient);
    }
    const int64_t state = arena.used();
    footprint.weights =
        own_weights + between_steps - arena.held();  // the only workspace so far is the replicated weights
    footprint.optimizer = state - footprint.weights - footprint.gradients;
    const int64_t held = arena.held();
    if (state > between_steps) parameters().release_gradients();

    train_on_batch(model_, *optimizer_, plan, micro_batches, 1, 0);

    footprint.peak = arena.peak();
    footprint.activations = std::min(arena.most_held() - held, footprint.peak - state);
    footprint.workspace = footprint.peak - state - footprint.activations;
    return footprint;
}

MemoryCheck find_memory_limit(const ModelSpec& spec, const Layout& layout, int rank, const Imitation& imitation,
                              int64_t memory_bytes, int64_t batch_size) {
    const int64_t in_flight = std::min(usual_in_flight(layout), divide_up(batch_size, layout.data_ranks()));
    const auto peak = [&](const SampleShape& sample) {
        // Two halves hold one more block's weights and gradients, and take most if one has all the tokens.
        std::vector samples(in_flight * layout.data_ranks(), sample);
        if (layout.interleaves() && batch_size > layout.data_ranks()) samples.resize(2 * samples.size(), {1, 1});
        const BatchPlan plan = plan_batch(std::move(samples), layout.data_ranks(), sample.tokens + 1, in_flight);
        DryRun run(spec, layout, rank, imitation);
        run.parameters().hold_gradients();  // as a step of several such micro-batches would
        return run.step(split_in_halves(plan)).peak;
    };
    // The arena's gaps differ a little from one batch to the next.
    const int64_t room = memory_bytes - memory_bytes / 32;
    if (spec.config.recommender) return find_recommender_limit(spec, layout, rank, imitation, room, batch_size);
    const auto fits = [&](const SampleShape& sample) { return peak(sample) <= room; };
    MemoryCheck check{{0}, peak({fewest_tokens, fewest_tokens})};
    if (check.least_bytes > room) return check;
    MemoryLimit& limit = check.limit;
    limit.tokens = largest_that([&](int64_t tokens) { return fits({tokens, tokens}); });
    if (!spec.config.vision) return check;
    const int64_t merge = spec.config.vision->merge;
    const int64_t image_tokens = largest_that([&](int64_t tokens) {
        return fits({tokens, tokens, {{{merge, merge * tokens}}}});
    });
    // A peak is the largest of several sums, each linear in the tokens and the patches. So if these two extremes fit,
    // every mixture of them does.
    const double extra =
        static_cast<double>(limit.tokens) / static_cast<double>(std::max<int64_t>(image_tokens, 1)) - 1;
    check.patches_per_token = merge * merge;
    limit.patch_weight = std::max(0.0, extra) / static_cast<double>(check.patches_per_token);
    return check;
}

MemoryCheck worst_of(const std::vector<MemoryCheck>& checks) {
    MemoryCheck worst;
    for (const MemoryCheck& check : checks) {
        worst.least_bytes = std::max(worst.least_bytes, check.least_bytes);
        worst.limit.tokens = std::min(worst.limit.tokens, check.limit.tokens);
    }
    if (!worst.fits()) return worst;
    // A rank with more room than the tightest can spend what it has over on patches.
    for (const MemoryCheck& check : checks) {
        const double share = static_cast<double>(worst.limit.tokens) / static_cast<double>(check.limit.tokens);
        const double weight =
            share * check.limit.patch_weight - (1 - share) / static_cast<double>(check.patches_per_token);
        worst.limit.patch_weight = std::max(worst.limit.patch_weight, weight);
    }
    return worst;
}

int64_t excess_of(const ModelSpec& spec, Layout layout, int rank, const Imitation& imitation, int64_t memory_bytes,
                  const MemoryLimit& limit, const BatchPlan& plan, std::span<const PackedSamples> micro_batches) {
    // Most steps that are short enough for a dry run to matter are nowhere near the limit.
    int64_t tokens = 0;
    int64_t patches = 0;
    for (const std::vector<MicroBatchShape>& of_rank : plan.micro_batches) {
        for (int index = 0; index < plan.halves.size(); index++) {
            const MicroBatchShape totals = totals_of(of_rank, plan.halves[index]);
            tokens = std::max(tokens, totals.tokens);
            patches = std::max(patches, totals.patches);
        }
    }
    const int64_t kept = layout.pipeline.schedule == Schedule::gpipe ? plan.halves.size() : 1;
    if (2 * kept * limit.cost(tokens, patches) <= limit.tokens) return 0;

    layout.recompute = plan.recompute;
    return std::max<int64_t>(0, DryRun(spec, layout, rank, imitation).step(plan, micro_batches).peak - memory_bytes);
}

}  // namespace titanite
