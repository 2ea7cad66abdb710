// The loss and its gradient in one operation, so that logits need no second copy.
#pragma once

#include "kernels/op.h"

namespace titanite {

constexpr int64_t most_ids = 1 << 24;  // so that fp32 holds every id

//     loss = -log(softmax(logits)[target]) = log(sum(exp(logits))) - logits[target]
// The first term's slope in logits[j] is exp(logits[j]) / sum(exp(logits)), which is the softmax. The second's is 1 at
// the target and 0 elsewhere. The step's loss is a mean, so this row's dy is a known number, gradient_scale:
//     dlogits = gradient_scale * (softmax(logits) - onehot(target))
// A loss in which the rows do not count alike, such as DPO's, multiplies each row's by its weight.
struct CrossEntropy {
    Tensor scores;   // (N, 2) fp32: the loss; then 1 if the target is the first of the largest logits, else 0
    Tensor logits;   // (N, V); replaced by dlogits, unless gradient_scale is 0
    Tensor targets;  // (N) int32
    float gradient_scale;
    Tensor weights;  // optional (N) fp32

    OpInfo describe() const {
        EXPECT(scores.has_shape(logits.rows(), 2) && targets.size() == logits.rows() && logits.columns() <= most_ids);
        EXPECT(!weights || weights.size() == logits.rows());
        return {"cross_entropy", reads(logits, targets, weights),
                gradient_scale != 0 ? writes(scores, logits) : writes(scores), 6 * logits.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// The same in two steps, for a vocabulary that is split over ranks, which exchange their summaries in between.
// A part has the ids from first_id on, and may have none. Targets are ids in the whole vocabulary.
struct SummarizeLogits {
    // The columns of a summary.
    static constexpr int largest = 0;       // logit; the lowest finite float if the part has no ids
    static constexpr int sum = 1;           // of exp(logit - largest)
    static constexpr int best_id = 2;       // the id of the first of the largest
    static constexpr int target_logit = 3;  // 0 if the target is in another part

    Tensor summary;  // (N, 4) fp32
    Tensor logits;   // (N, ids of this part)
    Tensor targets;  // (N) int32
    int64_t first_id;

    OpInfo describe() const {
        EXPECT(summary.has_shape(logits.rows(), 4) && targets.size() == logits.rows());
        EXPECT(first_id >= 0 && first_id + logits.columns() <= most_ids);
        return {"summarize_logits", reads(logits, targets), writes(summary), 3 * logits.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

// With top the largest logit of all parts:  sum(exp(logits - top)) = the sum over parts of sum * exp(largest - top)
// That sum is all that the softmax needs from other parts, so each part writes its own columns of dlogits.
struct SplitCrossEntropy {
    Tensor scores;     // (N, 2) fp32: those of CrossEntropy on the whole rows
    Tensor logits;     // this part's; replaced by dlogits, unless gradient_scale is 0
    Tensor summaries;  // (parts N, 4) fp32: every part's, in the order of their ids
    Tensor targets;    // (N) int32
    int64_t first_id;
    float gradient_scale;
    Tensor weights;  // optional (N) fp32

    OpInfo describe() const {
        const int64_t rows = logits.rows();
        EXPECT(scores.has_shape(rows, 2) && targets.size() == rows && summaries.columns() == 4);
        EXPECT(rows == 0 || (summaries.rows() > 0 && summaries.rows() % rows == 0));
        EXPECT(first_id >= 0 && first_id + logits.columns() <= most_ids);
        EXPECT(!weights || weights.size() == rows);
        if (gradient_scale == 0) return {"split_cross_entropy", reads(summaries, targets), writes(scores), 0};
        return {"split_cross_entropy", reads(logits, summaries, targets, weights), writes(scores, logits),
                3 * logits.size()};
    }
    void cpu() const;
    void cuda(Gpu& gpu) const;
};

}  // namespace titanite
