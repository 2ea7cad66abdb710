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

// For weights that do not fit.
std::string remedies(const ModelSpec& spec, const Layout& layout, Backend backend) {
    std::string text = fmt::format("Use more {} or a smaller model", backend == Backend::cuda ? "GPUs" : "hosts");
    if (layout.dp > 1) text += ", or --fsdp instead of --dp";
    if (layout.keep_weights) text += ", or --fsdp-weights regather";
    if (layout.replication.below_bytes || !layout.replication.replicate.empty()) text += ", or replicate less";
    if (!spec.trained && spec.dtype == DType::fp32) text += ", or --dtype bf16";
    return text;
}

}  // namespace

int64_t peak_bytes(const ModelSpec& spec, const Layout& layout, const BatchPlan& plan, int rank, Backend backend) {
    const std::unique_ptr<Device> device = Device::null(backend);
    Mesh mesh(*device, layout, rank);
    Model model(spec, mesh);
    model.parameters().gather_replicated();
    Optimizer optimizer(model.parameters(), {});
    run_batch(model, plan, {});
    optimizer.update(1, 0, optimizer.gradient_norm().value);
    return device->arena().peak();
}

MemoryLimit find_memory_limit(const ModelSpec& spec, const Mesh& mesh, int64_t batch_size) {
    const Layout& layout = mesh.layout();
    const Device& device = mesh.device();
    const int ranks = layout.ranks();
    const int64_t memory_bytes = device.arena().capacity();
    // A pipeline holds several micro-batches at once. Only GPipe ever holds more than this many.
    const int ahead = layout.works_ahead(Tower::embedding) || layout.works_ahead(Tower::vision) ? 1 : 0;
    const int64_t in_flight =
        std::min<int64_t>(ahead + (layout.pipeline.chunks() == 1 ? 1 : 2 * layout.pipeline.stages),
                          divide_up(batch_size, layout.data_ranks()));
    const auto peak = [&](const SampleShape& sample) {
        const BatchPlan plan = plan_batch(std::vector(in_flight * layout.data_ranks(), sample), layout.data_ranks(), 1);
        return peak_bytes(spec, layout, plan, mesh.rank(), device.backend());
    };
    // The arena's gaps differ a little from one batch to the next.
    const auto fits = [&](const SampleShape& sample) { return peak(sample) <= memory_bytes - memory_bytes / 32; };
    if (!fits({fewest_tokens, fewest_tokens})) {
        throw InputError("this model needs at least {} for each rank in a job of {}, and a rank has {}. {}",
                         format_bytes(peak({fewest_tokens, fewest_tokens})), count_of(ranks, "rank"),
                         format_bytes(memory_bytes), remedies(spec, layout, device.backend()));
    }
    MemoryLimit limit{largest_that([&](int64_t tokens) { return fits({tokens, tokens}); })};
    if (!spec.config.vision) return limit;
    const int64_t merge = spec.config.vision->merge;
    const int64_t image_tokens = largest_that([&](int64_t tokens) {
        return fits({tokens, tokens, {{{merge, merge * tokens}}}});
    });
    limit.image_weight =
        std::max(0.0, static_cast<double>(limit.tokens) / static_cast<double>(std::max<int64_t>(image_tokens, 1)) - 1);
    return limit;
}

}  // namespace titanite
