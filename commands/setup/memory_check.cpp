#include "commands/setup/memory_check.h"

#include "commands/plan/layout_search.h"
#include "commands/setup/choose_layout.h"
#include "core/log.h"
#include "core/text.h"

namespace titanite {
namespace {

std::string remedies(const ModelSpec& spec, const Layout& layout, Backend backend) {
    std::string text = fmt::format("Use more {} or a smaller model", backend == Backend::cuda ? "GPUs" : "hosts");
    if (layout.dp > 1) text += ", or --fsdp instead of --dp";
    if (layout.keep_weights) text += ", or --fsdp-weights regather";
    if (layout.replication.below_bytes || !layout.replication.replicate.empty()) text += ", or replicate less";
    if (!spec.trained && spec.dtype == DType::fp32) text += ", or --dtype bf16";
    return text;
}

// The speeds only put the layouts that fit in order, so usual ones will do.
Cluster cluster_like(const Machine& machine, DType dtype) {
    const bool on_gpu = machine.device->backend() == Backend::cuda;
    Hardware hardware = on_gpu ? usual_gpu.hardware(dtype) : usual_cpu(dtype, machine.share.threads);
    hardware.memory_bytes = machine.device->arena().capacity();
    const std::vector<std::string>& hosts = machine.hosts;
    return {hardware, machine.transport, static_cast<int>(hosts.size()),
            static_cast<int>(std::count(hosts.begin(), hosts.end(), hosts[0]))};
}

// Rank 0 looks for a way out while the others wait, so that all fail together.
[[noreturn]] void refuse(const char* what, int64_t bytes, const Options& options, const ModelSpec& spec,
                         const Machine& machine, const World& world) {
    std::string advice;
    try {
        if (world.rank() == 0 && spec.trained)
            advice =
                what_would_fit(options, Workload(options), cluster_like(machine, spec.dtype), machine.share.threads);
    } catch (const InputError& error) {  // bad data, say, which must not hide the lack of memory
        log::warning(fmt::format("cannot look for a layout that fits: {}", error.what()));
    }
    world.barrier();
    throw InputError("{} needs at least {} for each rank in a job of {}, and a rank has {}.\n{}", what,
                     format_bytes(bytes), count_of(world.size(), "rank"),
                     format_bytes(machine.device->arena().capacity()),
                     advice.empty() ? remedies(spec, machine.layout, machine.device->backend()) : advice);
}

}  // namespace

MemoryLimits agree_on_memory_limits(const Options& options, const ModelSpec& spec, const Machine& machine,
                                    const World& world) {
    const Device& device = *machine.device;
    Layout layout = machine.layout;
    MemoryLimits limits;
    MemoryCheck check;
    for (const Recompute recompute : recompute_choices(spec.trained ? options.recompute : "none")) {
        layout.recompute = recompute;
        check = worst_of(
            world.all_gather_values(find_memory_limit(spec, layout, world.rank(), {device.backend(), machine.transport},
                                                      device.arena().capacity(), options.batch_size)));
        if (check.fits()) limits[recompute] = check.limit;
    }
    if (limits.empty()) refuse("this model", check.least_bytes, options, spec, machine, world);
    return limits;
}

void refuse_batch(int64_t step, int64_t excess, const Options& options, const ModelSpec& spec, const Machine& machine,
                  const World& world) {
    const int64_t capacity = machine.device->arena().capacity();
    if (step == 1) refuse("the first step", capacity + excess, options, spec, machine, world);
    throw BadSampleError("step {} needs {} for each rank, and a rank has {}. {}", step, format_bytes(capacity + excess),
                         format_bytes(capacity),
                         machine.layout.pipeline.schedule == Schedule::gpipe
                             ? "GPipe holds a whole batch, where --pp-schedule 1f1b does not"
                             : "Lower --max-tokens or --max-pixels, or use more ranks");
}

PackingRules packing_rules(const Options& options, const Layout& layout, Backend backend) {
    // More tokens would cost memory, and gain no speed. A GPU needs enough to hide the gathering of weights.
    const int64_t usual_tokens = (backend == Backend::cuda ? 16384 : 2048) * layout.sharing_ranks();
    const int stages = layout.pipeline.stages;
    return {.ranks = layout.data_ranks(),
            .micro_tokens = options.micro_tokens.value_or(usual_tokens),
            .least_rounds = stages > 1 ? 4 * stages : 1,  // a pipeline idles while it fills and drains
            .limits = {{layout.recompute, {}}},
            .in_halves = layout.interleaves()};
}

}  // namespace titanite
