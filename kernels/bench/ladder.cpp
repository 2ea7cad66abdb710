#include "kernels/bench/ladder.h"

#include "kernels/bench/sizes.h"

namespace titanite::bench {
namespace {

// The operation, but computed by a rung.
template <class Op>
struct OnRung {
    Op op;
    Rung<Op> rung;

    OpInfo describe() const {
        OpInfo info = op.describe();
        info.gpu_scratch_bytes = rung.gpu_scratch_bytes != nullptr ? rung.gpu_scratch_bytes(op) : 0;
        return info;
    }
    void cpu() const { rung.cpu(op); }
    void cuda(Gpu& gpu) const { rung.cuda(gpu, op); }
};

template <class Op>
Case on_rung(Case chosen, const Rung<Op>& rung) {
    if (rung.is_shipped()) return chosen;
    chosen.make = [make = chosen.make, rung](Operands& in) {
        const Call shipped = make(in);
        return in.is_reference() ? shipped : Call(OnRung<Op>{shipped.op<Op>(), rung}, shipped.tolerance);
    };
    return chosen;
}

// The last of `cases` that runs the operation is timed, and the others are checked.
template <class Op>
RungCases cases_of(const Rung<Op>& rung, const Cases& cases, const std::string& kernel) {
    std::vector<Case> own;
    for (const Case& chosen : cases.list) {
        if (chosen.kernel == kernel) own.push_back(on_rung(chosen, rung));
    }
    return {rung.name, rung.idea, {own.begin(), own.end() - 1}, own.back()};
}

}  // namespace

Ladder rmsnorm_ladder(const Rungs<NormForward>& rungs, int64_t tokens, int64_t width) {
    Cases cases;
    cases.treatment.layouts = {Layout::dense, Layout::padded, Layout::odd_start, Layout::odd_stride};
    constexpr std::pair<int64_t, int64_t> awkward[]{{0, 16}, {1, 1}, {3, 7}, {5, 36}, {2, 1031}, {2, 4616}, {259, 8}};
    for (const auto& [rows, columns] : awkward) cases.norm(rows, columns, false, true);
    cases.treatment = {};
    cases.norm(std::min<int64_t>(tokens, 33), width, false, true);
    cases.norm(tokens, width, false, true);

    Ladder ladder{"rmsnorm"};
    for (const auto& rung : rungs) ladder.rungs.push_back(cases_of(rung, cases, "norm"));
    return ladder;
}

Ladder attention_ladder(const Rungs<AttentionForward>& rungs, int64_t tokens, Heads heads,
                        const Implementations& shipped_ones) {
    if (heads.size > widest_head)
        throw InputError("the attention ladder takes heads of up to {}, and this model's have {}", widest_head,
                         heads.size);
    const auto cases_for = [&](std::optional<AttentionKernels> implementation) {
        Cases cases;
        cases.treatment = {.layouts = {Layout::padded}, .attention = implementation};
        // cuDNN declines some of these, and compiles for a second for each of the others. `check` has it try them.
        if (implementation != AttentionKernels::cudnn) add_awkward_attention(cases);
        cases.treatment.layouts = {Layout::dense};
        cases.attention(cut(std::min<int64_t>(tokens, 200), 136), heads, true);
        cases.attention(cut(tokens, longest_sequence), heads, true);
        return cases;
    };

    Ladder ladder{"attention"};
    for (const auto& rung : rungs) {
        for (const auto& implementation : rung.is_shipped() ? shipped_ones : Implementations{std::nullopt}) {
            RungCases& added = ladder.rungs.emplace_back(cases_of(rung, cases_for(implementation), "attention"));
            added.name += added.timed.library();
            if (implementation == AttentionKernels::cudnn) added.idea = "NVIDIA's kernels, made for each kind of GPU";
        }
    }
    return ladder;
}

Ladder delta_rule_ladder(const Rungs<DeltaRuleForward>& rungs, int64_t tokens, DeltaHeads heads) {
    Cases cases;
    cases.treatment.layouts = {Layout::padded};
    add_awkward_delta_rule(cases);
    cases.treatment = {};
    cases.delta_rule({std::min<int64_t>(tokens, 136)}, heads);
    cases.delta_rule(cut_lengths(tokens, longest_sequence), heads);

    Ladder ladder{"delta"};
    for (const auto& rung : rungs) ladder.rungs.push_back(cases_of(rung, cases, "delta_rule"));
    return ladder;
}

Ladder experts_ladder(const std::string& name, const Rungs<GroupedMatmul>& rungs, ExpertsSizes sizes,
                      const std::string& result) {
    const auto [experts, rows, inputs, outputs] = sizes;
    Cases cases;
    cases.treatment.layouts = {Layout::padded};
    cases.grouped_linear({0, 1, 130, 0}, 8, 264);
    cases.grouped_linear({65, 2}, 328, 8);
    cases.treatment = {};
    cases.grouped_linear({std::min<int64_t>(rows, 33)}, inputs, outputs);
    std::vector<int64_t> counts(experts);
    const Random random(0, "routing");
    for (int64_t choice = 0; choice < experts * rows; choice++) counts[random.bits(choice) % experts]++;
    cases.grouped_linear(counts, inputs, outputs);
    std::erase_if(cases.list, [&](const Case& chosen) { return !chosen.sizes.starts_with(result + ":"); });

    Ladder ladder{.name = name, .bf16_only = true};
    for (const auto& rung : rungs) ladder.rungs.push_back(cases_of(rung, cases, "grouped_matmul"));
    return ladder;
}

}  // namespace titanite::bench
