#include "core/batch_plan.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <queue>
#include <utility>

namespace titanite {
namespace {

void add_to(MicroBatchShape& micro_batch, int place, const SampleShape& sample) {
    micro_batch.samples.push_back(place);
    micro_batch.tokens += sample.tokens;
    micro_batch.labels += sample.labels;
    micro_batch.images += std::ssize(sample.images);
    micro_batch.patches += sample.patches();
}

// Gives each sample in turn, longest first, to the shorter half.
std::array<MicroBatchShape, 2> halves_of(MicroBatchShape whole, const std::vector<SampleShape>& samples) {
    std::ranges::stable_sort(whole.samples, std::greater(), [&](int place) { return samples[place].tokens; });
    std::array<MicroBatchShape, 2> halves;
    for (const int place : whole.samples) add_to(halves[halves[1].tokens < halves[0].tokens], place, samples[place]);
    for (MicroBatchShape& half : halves) std::ranges::sort(half.samples);
    return halves;
}

// Gives each sample in turn, heaviest first, to the lightest micro-batch. Fails if that makes a micro-batch too large.
std::optional<std::vector<MicroBatchShape>> fill_micro_batches(const std::vector<SampleShape>& samples,
                                                               const std::vector<int64_t>& weights, int64_t count,
                                                               int64_t micro_tokens, const MemoryLimit& limit) {
    std::vector<int> heaviest_first(samples.size());
    std::iota(heaviest_first.begin(), heaviest_first.end(), 0);
    std::stable_sort(heaviest_first.begin(), heaviest_first.end(),
                     [&](int a, int b) { return weights[a] > weights[b]; });

    std::vector<MicroBatchShape> micro_batches(count);
    using Load = std::pair<int64_t, int64_t>;  // weight, micro-batch
    std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
    for (int64_t index = 0; index < count; index++) lightest.emplace(0, index);
    for (const int place : heaviest_first) {
        const auto [weight, index] = lightest.top();
        MicroBatchShape& micro_batch = micro_batches[index];
        add_to(micro_batch, place, samples[place]);
        const bool fits =
            micro_batch.tokens <= micro_tokens && limit.cost(micro_batch.tokens, micro_batch.patches) <= limit.tokens;
        if (!fits && micro_batch.samples.size() > 1) return std::nullopt;
        lightest.pop();
        lightest.emplace(weight + weights[place], index);
    }
    return micro_batches;
}

}  // namespace

int64_t SampleShape::patches() const {
    int64_t total = 0;
    for (const Grid& grid : images) total += grid.patches();
    return total;
}

MicroBatchShape totals_of(const std::vector<MicroBatchShape>& micro_batches, Extent halves) {
    MicroBatchShape totals;
    for (int64_t half = halves.first; half < halves.end(); half++) {
        totals.tokens += micro_batches[half].tokens;
        totals.labels += micro_batches[half].labels;
        totals.images += micro_batches[half].images;
        totals.patches += micro_batches[half].patches;
    }
    return totals;
}

const char* name_of(Recompute recompute) {
    return recompute == Recompute::none ? "none" : recompute == Recompute::selective ? "selective" : "full";
}

BatchPlan plan_batch(std::vector<SampleShape> samples, int ranks, int64_t micro_tokens, int64_t least_rounds,
                     const MemoryLimit& limit) {
    BatchPlan plan;
    std::vector<int64_t> lengths;
    std::vector<int64_t> costs;
    const int64_t memory = std::max<int64_t>(limit.tokens, 1);
    int64_t tokens_needed = 0;
    int64_t memory_needed = 0;
    for (const SampleShape& sample : samples) {
        plan.tokens += sample.tokens;
        plan.labels += sample.labels;
        tokens_needed += std::min(lengths.emplace_back(sample.tokens), micro_tokens);
        memory_needed += std::min(costs.emplace_back(limit.cost(sample.tokens, sample.patches())), memory);
    }

    // Even lengths keep the ranks in step. Even memory is the next best thing, if it saves a round.
    std::optional<std::vector<MicroBatchShape>> micro_batches;
    least_rounds = std::clamp<int64_t>(std::ssize(samples) / ranks, 1, least_rounds);
    for (int64_t rounds =
             std::max({least_rounds, tokens_needed / micro_tokens / ranks, memory_needed / memory / ranks});
         !micro_batches; rounds += 1 + rounds / 64) {
        micro_batches = fill_micro_batches(samples, lengths, rounds * ranks, micro_tokens, limit);
        if (!micro_batches && costs != lengths)
            micro_batches = fill_micro_batches(samples, costs, rounds * ranks, micro_tokens, limit);
    }

    // Ranks wait for each other in every micro-batch, so those of like size go side by side.
    std::stable_sort(micro_batches->begin(), micro_batches->end(),
                     [](const MicroBatchShape& a, const MicroBatchShape& b) { return a.tokens > b.tokens; });
    plan.micro_batches.resize(ranks);
    for (size_t index = 0; index < micro_batches->size(); index++) {
        MicroBatchShape& micro_batch = (*micro_batches)[index];
        std::sort(micro_batch.samples.begin(), micro_batch.samples.end());
        plan.micro_batches[index % ranks].push_back(std::move(micro_batch));
    }
    plan.halves = Cuts::even(std::ssize(plan.micro_batches[0]), static_cast<int>(plan.micro_batches[0].size()));
    plan.samples = std::move(samples);
    return plan;
}

BatchPlan split_in_halves(BatchPlan plan) {
    const auto wholes =
        std::exchange(plan.micro_batches, std::vector<std::vector<MicroBatchShape>>(plan.micro_batches.size()));
    plan.halves = {};
    for (size_t index = 0; index < wholes[0].size(); index++) {
        const bool splits = std::ranges::any_of(
            wholes, [&](const auto& micro_batches) { return micro_batches[index].samples.size() > 1; });
        for (size_t rank = 0; rank < wholes.size(); rank++) {
            const std::array<MicroBatchShape, 2> halves = halves_of(wholes[rank][index], plan.samples);
            plan.micro_batches[rank].insert(plan.micro_batches[rank].end(), halves.begin(),
                                            halves.begin() + (splits ? 2 : 1));
        }
        plan.halves.bounds.push_back(std::ssize(plan.micro_batches[0]));
    }
    return plan;
}

std::vector<PackingRules::Way> PackingRules::ways_for(const std::vector<SampleShape>& samples) const {
    std::vector<Way> ways;
    for (const auto& entry : limits) {
        const MemoryLimit& limit = entry.second;
        const bool admitted = std::ranges::all_of(samples, [&](const SampleShape& one) { return limit.admits(one); });
        if (!admitted && entry.first != limits.rbegin()->first) continue;
        for (const int quarters : {4, 3, 2, 0})  // with none, each sample is alone
            ways.emplace_back(entry.first, MemoryLimit{limit.tokens * quarters / 4, limit.patch_weight});
    }
    return ways;
}

BatchPlan PackingRules::plan(std::vector<SampleShape> samples, const Way& way) const {
    BatchPlan batch = plan_batch(std::move(samples), ranks, micro_tokens, least_rounds, way.second);
    batch.recompute = way.first;
    if (in_halves) return split_in_halves(std::move(batch));
    return batch;
}

}  // namespace titanite
