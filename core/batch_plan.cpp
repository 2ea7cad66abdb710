#include "core/batch_plan.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <queue>

namespace titanite {
namespace {

// Gives each sample in turn, longest first, to the emptiest pack. Fails if that takes a pack over the budget.
std::optional<std::vector<Pack>> fill_packs(const std::vector<SampleShape>& samples,
                                            const std::vector<int>& longest_first, int64_t count, int64_t budget) {
    std::vector<Pack> packs(count);
    using Load = std::pair<int64_t, int64_t>;  // tokens, pack
    std::priority_queue<Load, std::vector<Load>, std::greater<>> emptiest;
    for (int64_t index = 0; index < count; index++) emptiest.emplace(0, index);
    for (const int place : longest_first) {
        const SampleShape& sample = samples[place];
        const int64_t index = emptiest.top().second;
        Pack& pack = packs[index];
        if (!pack.samples.empty() && pack.tokens + sample.tokens > budget) return std::nullopt;
        pack.samples.push_back(place);
        pack.tokens += sample.tokens;
        pack.labels += sample.labels;
        pack.images += std::ssize(sample.images);
        pack.patches += sample.patches();
        emptiest.pop();
        emptiest.emplace(pack.tokens, index);
    }
    return packs;
}

}  // namespace

int64_t SampleShape::patches() const {
    int64_t total = 0;
    for (const Grid& grid : images) total += grid.patches();
    return total;
}

BatchPlan plan_batch(std::vector<SampleShape> samples, int ranks, int64_t micro_tokens, int64_t least_rounds) {
    BatchPlan plan;
    int64_t room_needed = 0;
    for (const SampleShape& sample : samples) {
        plan.tokens += sample.tokens;
        plan.labels += sample.labels;
        room_needed += std::min(sample.tokens, micro_tokens);
    }
    std::vector<int> longest_first(samples.size());
    std::iota(longest_first.begin(), longest_first.end(), 0);
    std::stable_sort(longest_first.begin(), longest_first.end(),
                     [&](int a, int b) { return samples[a].tokens > samples[b].tokens; });

    std::optional<std::vector<Pack>> packs;
    least_rounds = std::clamp<int64_t>(std::ssize(samples) / ranks, 1, least_rounds);
    for (int64_t rounds = std::max(least_rounds, room_needed / micro_tokens / ranks); !packs;
         rounds += 1 + rounds / 64) {
        packs = fill_packs(samples, longest_first, rounds * ranks, micro_tokens);
    }

    // Ranks wait for each other in every micro-batch, so packs of like size go side by side.
    std::stable_sort(packs->begin(), packs->end(), [](const Pack& a, const Pack& b) { return a.tokens > b.tokens; });
    plan.packs.resize(ranks);
    for (size_t index = 0; index < packs->size(); index++) {
        Pack& pack = (*packs)[index];
        std::sort(pack.samples.begin(), pack.samples.end());
        plan.packs[index % ranks].push_back(std::move(pack));
    }
    plan.samples = std::move(samples);
    return plan;
}

}  // namespace titanite
