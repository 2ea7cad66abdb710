// The cases of cross_entropy.h and dpo.h.
#include "kernels/bench/cases/common.h"
#include "kernels/cross_entropy.h"
#include "kernels/dpo.h"

namespace titanite::bench {
namespace {

// Seven rows, which repeat. In the first the target is the largest; in the next two it ties with the first id, and
// with the last.
struct Predictions {
    static constexpr int64_t rows = 7;

    Predictions(const Random& random, int64_t vocabulary, double mean)
        : ids(vocabulary),
          logits(noise(random, rows * ids, 2, mean)),
          tolerance{128 + 4 * std::abs(mean), 0, 1.0 / ids} {
        targets = tabulate(rows, [&](int64_t row) {
            return row == 3 ? 0 : row == 4 ? ids - 1 : random.bits(-1 - row) % ids;
        });
        const auto raise = [&](int64_t row, int64_t id) { logits[row * ids + id] = mean + 8; };
        for (int64_t row = 0; row < 3; row++) raise(row, targets[row]);
        raise(1, 0);
        raise(2, ids - 1);
    }

    Values columns(int64_t first, int64_t count) const {
        return tabulate(rows * count, [&](int64_t i) { return logits[i / count * ids + first + i % count]; });
    }

    int64_t ids;
    Values logits;
    Values targets;
    Tolerance tolerance;
};

// Cases with an odd number of rows have them.
Tensor row_weights(Operands& in, int64_t rows) {
    return rows % 2 == 1 ? in.given(rows, 1, flat_fp32, {1, -0.75F, 0.5F}) : Tensor();
}

}  // namespace

void Cases::cross_entropy(int64_t rows, int64_t ids, bool gradient, double mean) {
    const std::string sizes = shape(rows, ids) + when(!gradient, ", no gradient") + when(mean != 0, ", far from 0");
    declare("cross_entropy", sizes, [=](Operands& in) {
        const Predictions whole(in.random(), ids, mean);
        return Call(
            CrossEntropy{in.output(rows, 2, flat_fp32), in.given(rows, ids, {}, whole.logits),
                         in.given(rows, 1, indices, whole.targets), gradient ? 0.25F : 0, row_weights(in, rows)},
            whole.tolerance);
    });
}

void Cases::split_cross_entropy(int64_t rows, const std::vector<int64_t>& ids, size_t part, bool gradient,
                                double mean) {
    const std::string sizes = fmt::format("{} of {}{}{}", shape(rows, ids[part]), total(ids),
                                          when(!gradient, ", no gradient"), when(mean != 0, ", far from 0"));
    const auto summarize = [=](Operands& in, const Predictions& whole, size_t index, const Tensor& summary) {
        const int64_t first = std::accumulate(ids.begin(), ids.begin() + index, int64_t{0});
        return SummarizeLogits{summary, in.given(rows, ids[index], {}, whole.columns(first, ids[index])),
                               in.given(rows, 1, indices, whole.targets), first};
    };
    declare("summarize_logits", sizes, [=](Operands& in) {
        const Predictions whole(in.random(), total(ids), mean);
        // Beside the lowest float, any error would pass for a rounding.
        return Call(summarize(in, whole, part, in.output(rows, 4, flat_fp32)), ids[part] == 0 ? exact : Tolerance{});
    });
    declare("split_cross_entropy", sizes, [=](Operands& in) {
        const Predictions whole(in.random(), total(ids), mean);
        const Tensor summaries = in.output(std::ssize(ids) * rows, 4, flat_fp32);
        std::vector<SummarizeLogits> parts;
        for (size_t i = 0; i < ids.size(); i++)
            parts.push_back(in.prepare(summarize(in, whole, i, summaries.slice_rows(i * rows, rows))));
        const SummarizeLogits& mine = parts[part];
        return Call(SplitCrossEntropy{in.output(rows, 2, flat_fp32), mine.logits, summaries, mine.targets,
                                      mine.first_id, gradient ? 0.25F : 0, row_weights(in, rows)},
                    whole.tolerance);
    });
}

// The reference is near the scores' sums, as in a run, so that the sigmoid is not flat.
void Cases::dpo_weights(const std::vector<int64_t>& labels) {
    const int64_t rows = total(labels), sides = std::ssize(labels);
    declare("dpo_weights", fmt::format("{} sides, {} labels", sides, rows), [=](Operands& in) {
        const Values drift = noise(in.random(), sides, 3);
        const Values reference = tabulate(sides, [&](int64_t side) { return drift[side] - 2.0 * labels[side]; });
        return Call(DpoWeights{in.output(rows, 1, vector_fp32), in.input(rows, 2, matrix_fp32, 0.25, 2),
                               offsets_of(in, labels), in.given(sides / 2, 2, matrix_fp32, reference), 0.1F},
                    Tolerance{64.0 + static_cast<double>(rows), 0, 0.1});
    });
}

}  // namespace titanite::bench
