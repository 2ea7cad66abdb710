#include "commands/setup/memory_check.h"

#include "commands/setup/choose_layout.h"
#include "core/log.h"
#include "core/text.h"
#include "model/io/slices.h"

namespace titanite {
namespace {

std::string remedies(const ModelSpec& spec, const Layout& layout, Backend backend) {
    std::string text = fmt::format("Use more {} or a smaller model", backend == Backend::cuda ? "GPUs" : "hosts");
    if (layout.with_tables) return text + ", or a smaller --batch-size, or split more tables with --shard-table";
    if (layout.dp > 1) text += ", or --fsdp instead of --dp";
    if (layout.keep_weights) text += ", or --fsdp-weights regather";
    if (layout.replication.below_bytes || !layout.replication.replicate.empty()) text += ", or replicate less";
    if (!spec.trained && spec.dtype == DType::fp32) text += ", or --dtype bf16";
    if (!spec.trained && spec.tuning.quantize == Quantize::none) text += ", or --quantize nf4";
    if (!spec.trained && backend == Backend::cuda && layout.offload != Offload::all) text += ", or --offload all";
    return text;
}

// Rank 0 looks for a way out while the others wait, so that all fail together.
[[noreturn]] void refuse(const std::string& problem, const MemoryGuard& guard) {
    const auto& [spec, machine, world, advise] = guard;
    std::string advice;
    try {
        if (world.rank() == 0 && spec.trained) advice = advise();
    } catch (const InputError& error) {  // bad data, say, which must not hide the lack of memory
        log::warning(fmt::format("cannot look for a layout that fits: {}", error.what()));
    }
    world.barrier();
    throw InputError("{}\n{}", problem,
                     advice.empty() ? remedies(spec, machine.layout, machine.device->backend()) : advice);
}

std::string shortage(const char* what, int64_t bytes, const Machine& machine) {
    return fmt::format("{} needs at least {} for each rank in a job of {}, and a rank has {}.", what,
                       format_bytes(bytes), count_of(machine.layout.ranks(), "rank"),
                       format_bytes(machine.device->arena().capacity()));
}

// Pinned memory cannot be swapped out, so taking too much would have the system kill some process.
void check_host_memory(const MemoryGuard& guard) {
    const ModelSpec& spec = guard.spec;
    const Machine& machine = guard.machine;
    const World& world = guard.world;
    if (machine.mesh.offload() == Offload::none) return;
    int64_t saving = 0;  // rank 0 gathers the unfrozen tensors whole, to write the adapter
    for (const TensorSlice& tensor :
         world.rank() == 0 && !spec.tuning.unfrozen.empty() ? all_tensors(spec) : std::vector<TensorSlice>())
        saving += spec.tuning.trains(tensor.name) ? 4 * tensor.whole_size() : 0;
    const std::array mine{DryRun(spec, machine.layout, world.rank(), {Backend::cuda}).host_bytes() + saving,
                          machine.offload_bytes};
    const auto [needed, there] =
        std::ranges::max(world.all_gather_values(mine), {}, [](const auto& rank) { return rank[0] - rank[1]; });
    if (needed <= there) return;
    refuse(fmt::format("--offload {} needs {} of the host's memory for a rank, and a rank has {} (--max-host-memory).",
                       machine.layout.offload == Offload::all ? "all" : "optimizer", format_bytes(needed),
                       format_bytes(there)),
           guard);
}

}  // namespace

MemoryLimits MemoryGuard::agree_on_limits(std::optional<Recompute> asked, const BatchSettings& batch) const {
    const Device& device = *machine.device;
    Layout layout = machine.layout;
    MemoryLimits limits;
    MemoryCheck check;
    for (const Recompute recompute : recompute_choices(spec.trained ? asked : Recompute::none)) {
        layout.recompute = recompute;
        check = worst_of(world.all_gather_values(find_memory_limit(
            spec, layout, world.rank(), {device.backend(), machine.transport}, device.arena().capacity(), batch.size)));
        if (check.fits() && (asked || !spec.trained || !starves_gpu(check.limit, batch, layout, device.backend())))
            limits[recompute] = check.limit;
    }
    if (limits.empty()) refuse(shortage("this model", check.least_bytes, machine), *this);
    check_host_memory(*this);
    return limits;
}

void MemoryGuard::refuse_batch(int64_t step, int64_t excess) const {
    const int64_t capacity = machine.device->arena().capacity();
    if (step == 1) refuse(shortage("the first step", capacity + excess, machine), *this);
    throw BadSampleError("step {} needs {} for each rank, and a rank has {}. {}", step, format_bytes(capacity + excess),
                         format_bytes(capacity),
                         machine.layout.pipeline.schedule == Schedule::gpipe
                             ? "GPipe holds a whole batch, where --pp-schedule 1f1b does not"
                             : "Lower --max-tokens or --max-pixels, or use more ranks");
}

bool starves_gpu(const MemoryLimit& limit, const BatchSettings& batch, const Layout& layout, Backend backend) {
    return layout.recompute != Recompute::full && backend == Backend::cuda && layout.offload == Offload::all &&
           limit.tokens < packing_rules(batch, layout, backend).micro_tokens / 2;
}

PackingRules packing_rules(const BatchSettings& batch, const Layout& layout, Backend backend) {
    // More tokens would cost memory, and gain no speed. A GPU needs enough to hide the gathering of weights.
    // Look-ups in tables cost so little that a rank takes all of its own at once, if they fit.
    const int64_t usual_tokens =
        layout.with_tables ? 1'000'000'000 : (backend == Backend::cuda ? 16384 : 2048) * layout.sharing_ranks();
    const int stages = layout.pipeline.stages;
    return {.ranks = layout.data_ranks(),
            .micro_tokens = batch.micro_tokens.value_or(usual_tokens),
            .least_rounds = stages > 1 ? 4 * stages : 1,  // a pipeline idles while it fills and drains
            .limits = {{layout.recompute, {}}},
            .in_halves = layout.interleaves()};
}

}  // namespace titanite
