#include "model/memory.h"

#include <cmath>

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

}  // namespace

DryRun::DryRun(const ModelSpec& spec, const Layout& layout, int rank, const Imitation& imitation)
    : device_(Device::null(imitation.backend)),
      mesh_(*device_, layout, rank, imitate(imitation.transport)),
      model_(spec, mesh_) {
    device_->supposed_skew = imitation.skew;
    parameters().gather_replicated();  // as loading the weights does
    optimizer_.emplace(parameters(), AdamSettings());
}

Footprint DryRun::step(const BatchPlan& plan, std::span<const PackedSamples> packs) {
    const Arena& arena = device_->arena();
    Footprint footprint{.kept_elements = parameters().kept_elements()};
    int64_t own_weights = 0;
    for (const ParamBuffer& buffer : parameters().buffers()) {
        own_weights += buffer.own().weights.allocation().bytes;
        if (buffer.own().gradient) footprint.gradients += buffer.own().gradient.allocation().bytes;
    }
    const int64_t state = arena.used();
    footprint.weights = own_weights + state - arena.held();  // the only workspace so far is the replicated weights
    footprint.optimizer = state - footprint.weights - footprint.gradients;
    const int64_t held = arena.held();

    train_on_batch(model_, *optimizer_, plan, packs, 1, 0);

    footprint.peak = arena.peak();
    footprint.activations = std::min(arena.most_held() - held, footprint.peak - state);
    footprint.workspace = footprint.peak - state - footprint.activations;
    return footprint;
}

MemoryCheck find_memory_limit(const ModelSpec& spec, const Layout& layout, int rank, const Imitation& imitation,
                              int64_t memory_bytes, int64_t batch_size) {
    // A pipeline holds several micro-batches at once. Only GPipe ever holds more than this many.
    const int ahead = layout.works_ahead(Tower::embedding) || layout.works_ahead(Tower::vision) ? 1 : 0;
    const int64_t in_flight =
        std::min<int64_t>(ahead + (layout.pipeline.chunks() == 1 ? 1 : 2 * layout.pipeline.stages),
                          divide_up(batch_size, layout.data_ranks()));
    const auto peak = [&](const SampleShape& sample) {
        const BatchPlan plan = plan_batch(std::vector(in_flight * layout.data_ranks(), sample), layout.data_ranks(), 1);
        return DryRun(spec, layout, rank, imitation).step(plan).peak;
    };
    // The arena's gaps differ a little from one batch to the next.
    const int64_t room = memory_bytes - memory_bytes / 32;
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
    limit.image_weight =
        std::max(0.0, static_cast<double>(limit.tokens) / static_cast<double>(std::max<int64_t>(image_tokens, 1)) - 1);
    return check;
}

MemoryCheck worst_of(const std::vector<MemoryCheck>& checks) {
    MemoryCheck worst;
    double image_tokens = std::numeric_limits<double>::infinity();
    for (const auto& [limit, least_bytes] : checks) {
        worst.least_bytes = std::max(worst.least_bytes, least_bytes);
        worst.limit.tokens = std::min(worst.limit.tokens, limit.tokens);
        image_tokens = std::min(image_tokens, static_cast<double>(limit.tokens) / (1 + limit.image_weight));
    }
    if (worst.fits()) worst.limit.image_weight = static_cast<double>(worst.limit.tokens) / image_tokens - 1;
    return worst;
}

}  // namespace titanite
