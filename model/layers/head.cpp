#include "model/layers/head.h"

#include "model/layers/gather.h"
#include "model/micro_batch.h"

namespace titanite {
namespace {

// Each chunk reads the whole matrix twice and rewrites its gradient, so a chunk must have rows enough to pay for that.
// Where there are several chunks, each has at least half this many rows.
int64_t most_chunk_rows(Backend backend) { return backend == Backend::cuda ? 4096 : 1024; }

struct HeadSaved {
    Tensor rows;
    Tensor normed;
};

// A tied head computes with the table itself if the two are on the same ranks, and otherwise with a copy.
Linear output_layer(const Scope& scope, Block& head, const DecoderConfig& config, const Param* tied_table) {
    if (tied_table == nullptr) return Linear::some_outputs(scope, config.vocabulary, config.width, false);
    const Layout& layout = scope.mesh().layout();
    if (!layout.is_placed(Tower::embedding) && layout.pipeline.stage_of(layout.pipeline.chunks() - 1) == 0)
        return Linear(head.use(*tied_table));
    return Linear(scope.borrow(*tied_table, share_of(config.vocabulary, scope.tp())));
}

}  // namespace

Head::Head(const Scope::Site& site, const Block* source, const ModelConfig& config, const Param* tied_table)
    : Block("lm_head", {source}),
      scope_(site, *this),
      norm_(Norm::rms(scope_.at(config.decoder_prefix() + ".norm"), config.decoder)),
      first_id_(share_of(config.decoder.vocabulary, site.tp).first),
      output_(output_layer(scope_, *this, config.decoder, tied_table)) {}

Tensor Head::forward(const Pass& pass, std::any& saved, const Inputs& inputs) const {
    const MicroBatch& batch = pass.batch;
    const Tensor rows = gather_rows(pass, inputs[0], batch.target_rows);  // (N, H)
    const Tensor normed = norm_.forward(pass, rows);
    if (pass.training) {
        saved = HeadSaved{rows, normed};
    } else if (batch.logits) {
        output_.forward_into(pass, batch.logits, normed);
    } else {
        score(pass, normed);
    }
    return {};
}

Block::Inputs Head::backward(const Pass& pass, const std::any& saved, Tensor /*dy*/) const {
    const auto& [rows, normed] = std::any_cast<const HeadSaved&>(saved);
    const Tensor drows = norm_.backward(pass, rows, score(pass, normed));
    const Tensor dx = pass.device.zeros(pass.dtype, pass.batch.tokens(), rows.columns());
    pass.run(AddToRows{dx, drows, pass.batch.target_rows});
    return {dx};
}

// In training, returns the gradient of `my_normed`.
Tensor Head::score(Pass pass, const Tensor& my_normed) const {
    pass.put_off = nullptr;  // that would keep every chunk's logits
    const MicroBatch& batch = pass.batch;
    const Tensor normed = pass.await(batch.tp_labels.all_gather(my_normed));
    Tensor weights;
    if (batch.weigh_labels) {
        const Labelled repeated(pass.device, {name(), Label::recompute, pass.device.label.micro_batch});
        run_chunks(pass, normed, {}, {});
        weights = batch.cp_labels.my_rows(batch.weigh_labels(batch.scores));
    }
    const Tensor dnormed = pass.training ? batch.tp_labels.empty(pass.dtype, normed.columns()) : Tensor();
    run_chunks(pass, normed, dnormed, weights);
    return pass.training ? pass.await(batch.tp_labels.reduce_scatter(dnormed)) : Tensor();
}

// Even without labels there is one chunk, so that every rank has a gradient to reduce.
void Head::run_chunks(const Pass& pass, const Tensor& normed, const Tensor& dnormed, const Tensor& weights) const {
    const MicroBatch& batch = pass.batch;
    const Tensor scores = batch.cp_labels.my_rows(batch.scores);
    const auto count =
        static_cast<int>(std::max<int64_t>(1, divide_up(normed.rows(), most_chunk_rows(pass.device.backend()))));
    const Cuts chunks = Cuts::chunks(normed.rows(), count);  // the first is the largest, so all fit where it was
    for (int chunk = 0; chunk < count; chunk++) {
        const auto part = [&](const Tensor& tensor) {
            return tensor ? tensor.slice_rows(chunks[chunk].first, chunks[chunk].count) : tensor;
        };
        const Tensor logits = output_.forward(pass, part(normed));  // (rows, V / tp), and then their gradient
        cross_entropy(pass,
                      {part(scores), logits, part(batch.targets), dnormed ? batch.gradient_scale : 0, part(weights)});
        if (dnormed)
            output_.add_gradients(pass, part(normed), logits, output_.input_gradient(pass, part(dnormed), logits));
    }
    batch.cp_labels.fill_in(batch.scores);  // a sample's score depends on all its labels
}

// Where the vocabulary is split, the ranks exchange four numbers for each row, and never the logits.
void Head::cross_entropy(const Pass& pass, const CrossEntropy& op) const {
    Group& tp = scope_.tp();
    if (tp.size() == 1) return pass.run(op);
    const Tensor summary = pass.device.empty(DType::fp32, op.logits.rows(), 4);
    pass.run(SummarizeLogits{summary, op.logits, op.targets, first_id_});
    Tensor summaries;
    tp.all_gather(summaries, summary).wait();
    pass.run(SplitCrossEntropy{op.scores, op.logits, summaries, op.targets, first_id_, op.gradient_scale, op.weights});
}

}  // namespace titanite
