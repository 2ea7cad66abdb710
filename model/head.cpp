#include "model/head.h"

#include "kernels/cross_entropy.h"
#include "model/gather.h"
#include "model/micro_batch.h"

namespace titanite {
namespace {

// Each chunk reads the whole matrix twice and rewrites its gradient, so a chunk must have rows enough to pay for that.
// Chunks are equal, and so have more than half of this.
int64_t most_chunk_rows(Backend backend) { return backend == Backend::cuda ? 4096 : 1024; }

struct Saved {
    Tensor rows;
    Tensor normed;
};

}  // namespace

Head::Head(const Scope::Tower& tower, const Block* source, const ModelConfig& config, const Param* tied_table)
    : Block("lm_head", {source}),
      scope_(tower, *this),
      norm_(Norm::rms(scope_.at(config.decoder_prefix() + ".norm"), config.decoder.width, config.decoder.norm_eps)),
      output_(tied_table != nullptr ? Linear(use(*tied_table))
                                    : Linear(scope_, config.decoder.vocabulary, config.decoder.width, false)) {}

Tensor Head::forward(const Pass& pass, std::any& saved, const Inputs& inputs) const {
    const MicroBatch& batch = pass.batch;
    const Tensor rows = gather_rows(pass, inputs[0], batch.target_rows);  // (N, H)
    const Tensor normed = norm_.forward(pass, rows);
    if (pass.training) {
        saved = Saved{rows, normed};
    } else if (batch.logits) {
        output_.forward_into(pass, batch.logits, normed);
    } else {
        score(pass, normed);
    }
    return {};
}

Block::Inputs Head::backward(const Pass& pass, const std::any& saved, Tensor /*dy*/) const {
    const auto& [rows, normed] = std::any_cast<const Saved&>(saved);
    const Tensor drows = norm_.backward(pass, rows, score(pass, normed));
    const Tensor dx = pass.device.zeros(pass.dtype, pass.batch.ids.size(), rows.columns());
    pass.run(AddToRows{dx, drows, pass.batch.target_rows});
    return {dx};
}

Tensor Head::score(const Pass& pass, const Tensor& normed) const {
    const MicroBatch& batch = pass.batch;
    const int64_t total = normed.rows();
    const int64_t chunks = divide_up(total, most_chunk_rows(pass.device.backend()));
    Tensor dnormed = pass.training ? pass.device.empty_like(normed) : Tensor();
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        const int64_t first = chunk * total / chunks;
        const int64_t count = (chunk + 1) * total / chunks - first;
        const auto part = [&](const Tensor& tensor) { return tensor.slice_rows(first, count); };
        const Tensor logits = output_.forward(pass, part(normed));  // (count, V), and then their gradient
        pass.run(
            CrossEntropy{part(batch.scores), logits, part(batch.targets), pass.training ? batch.gradient_scale : 0});
        if (pass.training) pass.run(Copy{part(dnormed), output_.backward(pass, part(normed), logits)});
    }
    return dnormed;
}

}  // namespace titanite
