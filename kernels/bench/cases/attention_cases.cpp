// The cases of attention.h.
#include "kernels/attention.h"
#include "kernels/bench/cases/common.h"

namespace titanite::bench {

void Cases::attention(const std::vector<Length>& lengths, Heads heads, bool causal, double mean_score, int64_t window) {
    std::vector<int64_t> queries;
    std::vector<int64_t> keys;
    Sequences facts{.causal = causal, .window = window};
    for (const Length& length : lengths) {
        queries.push_back(length.queries);
        keys.push_back(length.keys);
        facts.longest = std::max(facts.longest, length.keys);
        facts.pairs += length.queries * length.keys - (causal ? length.queries * (length.queries - 1) / 2 : 0);
        for (int64_t seen = length.keys; window > 0 && seen > std::max(window, length.keys - length.queries); seen--)
            facts.pairs -= seen - window;
    }
    if (treatment.attention == AttentionKernels::cudnn && (keys.empty() || keys != queries || window > 0))
        return;  // never its work
    const int64_t q_rows = total(queries);
    const int64_t k_rows = total(keys);
    const int64_t q_width = heads.query * heads.size;
    const int64_t k_width = heads.key * heads.size;
    const std::string sizes = fmt::format("{} in {}, {}/{} x {}{}{}{}", q_rows, lengths.size(), heads.query, heads.key,
                                          heads.size, when(causal, ", causal"), when(k_rows != q_rows, ", more keys"),
                                          when(mean_score != 0, ", far from 0")) +
                              when(window > 0, ", window");

    // Giving every element of q and k this much moves all scores by mean_score.
    const double shift = std::sqrt(std::abs(mean_score) / std::sqrt(heads.size));
    const auto forward = [=](Operands& in) {
        Sequences sequences = facts;
        sequences.query_offsets = offsets_of(in, queries);
        sequences.key_offsets = keys == queries ? sequences.query_offsets : offsets_of(in, keys);
        return AttentionForward{in.output(q_rows, q_width),
                                in.output(q_rows, heads.query, flat_fp32),
                                in.input(q_rows, q_width, {}, 1, shift),
                                in.input(k_rows, k_width, {}, 1, std::copysign(shift, mean_score)),
                                in.input(k_rows, k_width),
                                sequences};
    };
    // A score's absolute error is its probability's relative one. Tensor cores take p and ds in bf16, and in dq the
    // keys' common part multiplies ds's roundings, though it adds nothing to the result.
    const double fp32_roundings = 256 + 32 * std::abs(mean_score);
    Tolerance tolerance{fp32_roundings, 4};
    if (treatment.attention == AttentionKernels::cudnn)
        tolerance.fp32_slack = 2e-2;  // what NVIDIA's tests allow its lse
    declare("attention", sizes, [=](Operands& in) { return Call(forward(in), tolerance); });
    declare("attention_backward", sizes, [=](Operands& in) {
        return Call(AttentionBackward{in.output(q_rows, q_width), in.output(k_rows, k_width),
                                      in.output(k_rows, k_width), in.input(q_rows, q_width), in.prepare(forward(in))},
                    {fp32_roundings * (1 + shift), 8 * (1 + shift)});
    });
}

}  // namespace titanite::bench
