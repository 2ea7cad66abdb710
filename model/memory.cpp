#include "model/memory.h"

#include <cmath>

#include "core/text.h"
#include "model/step.h"
#include "parallel/optimizer.h"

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

int64_t peak_bytes(const ModelSpec& spec, const BatchPlan& plan, int rank, Backend backend) {
    const std::unique_ptr<Device> device = Device::null(backend);
    Group group = Group::of_all(*device, nullptr, static_cast<int>(plan.packs.size()), rank);
    Model model(spec, group);
    Optimizer optimizer(model.parameters(), {});
    run_batch(model, plan, {});
    optimizer.update(1, 0, optimizer.gradient_norm().value);
    return device->arena().peak();
}

MemoryLimit find_memory_limit(const ModelSpec& spec, int ranks, const Device& device) {
    const int64_t memory_bytes = device.arena().capacity();
    const auto peak = [&](SampleShape sample) {
        return peak_bytes(spec, plan_batch({std::move(sample)}, ranks, 1), 0, device.backend());
    };
    // The arena's gaps differ a little from one batch to the next.
    const auto fits = [&](SampleShape sample) { return peak(std::move(sample)) <= memory_bytes - memory_bytes / 32; };
    if (!fits({fewest_tokens, fewest_tokens})) {
        throw InputError(
            "this model needs at least {} for each rank in a job of {}, and a rank has {}. Use more {} or a smaller "
            "model{}",
            format_bytes(peak({fewest_tokens, fewest_tokens})), count_of(ranks, "rank"), format_bytes(memory_bytes),
            device.backend() == Backend::cuda ? "GPUs" : "hosts",
            !spec.trained && spec.dtype == DType::fp32 ? ", or --dtype bf16" : "");
    }
    MemoryLimit limit{largest_that([&](int64_t tokens) { return fits({tokens, tokens}); })};
    if (!spec.config.vision) return limit;
    const int64_t merge = spec.config.vision->merge;
    const int64_t image_tokens = largest_that([&](int64_t tokens) {
        return fits({tokens, tokens, {{merge, merge * tokens}}});
    });
    limit.image_weight =
        std::max(0.0, static_cast<double>(limit.tokens) / static_cast<double>(std::max<int64_t>(image_tokens, 1)) - 1);
    return limit;
}

}  // namespace titanite
