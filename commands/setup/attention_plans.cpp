#include "commands/setup/attention_plans.h"

#include <set>

#include "kernels/cuda/cudnn_attention.h"
#include "kernels/cuda/gpu.h"
#include "model/memory.h"

namespace titanite {
namespace {

// Beyond this, as for a sample that is longer than a micro-batch, a plan is compiled when it is first needed.
constexpr int64_t images_per_sample = 4;
constexpr int most_compilers = 8;  // each takes hundreds of megabytes

// A dry run shows which heads this rank attends over, and how they lie in memory.
class AttentionCalls final : public Watcher {
public:
    explicit AttentionCalls(const Gpu& gpu) : gpu_(gpu) {}

    void before_kernel(const OpInfo& info) override {
        const std::string_view name = info.name;
        const int architecture = gpu_.facts().architecture;
        if (name == "attention") add(CudnnLayout(*static_cast<const AttentionForward*>(info.op), architecture));
        if (name == "attention_backward")
            add(CudnnLayout(*static_cast<const AttentionBackward*>(info.op), architecture,
                            gpu_.settings.deterministic));
    }

    std::set<CudnnShape> examples;

private:
    void add(const CudnnLayout& layout) {
        if (!layout.is_wasteful() && !layout.is_too_wide()) examples.insert(layout.shape);
    }

    const Gpu& gpu_;
};

}  // namespace

void prepare_attention(const Machine& machine, const ModelSpec& spec, int64_t batch_size, int64_t micro_tokens) {
    Gpu* gpu = machine.device->gpu();
    if (gpu == nullptr || spec.dtype != DType::bf16 || gpu->settings.attention == AttentionKernels::native) return;
    if (!prefers_cudnn(gpu->facts().architecture)) return;

    const int64_t merge = spec.config.vision ? spec.config.vision->merge : 0;
    SampleShape sample{2, 1};
    if (spec.config.vision) sample.images = {{{merge, merge}}};
    const int data_ranks = machine.layout.data_ranks();
    DryRun run(spec, machine.layout, machine.mesh.rank(), {Backend::cuda, machine.transport});
    AttentionCalls calls(*gpu);
    const Watching watching(run.mesh().device(), calls);
    run.step(plan_batch(std::vector(data_ranks, sample), data_ranks, 1));

    const AttentionBounds decoder{(spec.loss.takes_pairs() ? 2 : 1) * batch_size, micro_tokens};
    const AttentionBounds vision{images_per_sample * batch_size, merge * merge * micro_tokens};
    std::vector<CudnnShape> shapes;
    for (const CudnnShape& example : calls.examples)
        std::ranges::copy(shapes_within(example, example.causal ? decoder : vision), std::back_inserter(shapes));
    if constexpr (built_with_cuda) cuda::prepare_cudnn(*gpu, shapes, std::min(machine.share.threads, most_compilers));
}

}  // namespace titanite
