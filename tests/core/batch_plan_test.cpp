// Packing samples into micro-batches.
#include "core/batch_plan.h"

#include "core/random.h"
#include "tests/support/scratch.h"

namespace titanite::test {

TEST_CASE("batch plan: every sample once, within the budget, and equally many micro-batches on each rank") {
    const Random random(0, "plans");
    uint64_t draws = 0;
    const auto up_to = [&](int most) { return static_cast<int>(random.bits(draws++) % most) + 1; };
    for (int trial = 0; trial < 300; trial++) {
        std::vector<SampleShape> samples(up_to(40));
        for (SampleShape& sample : samples) sample.tokens = up_to(300);
        const int ranks = up_to(9), budget = up_to(700);
        const BatchPlan plan = plan_batch(samples, ranks, budget);
        REQUIRE(std::ssize(plan.micro_batches) == ranks);
        std::vector<int> times(samples.size());
        for (const std::vector<MicroBatchShape>& micro_batches : plan.micro_batches) {
            REQUIRE(micro_batches.size() == plan.micro_batches[0].size());
            for (const MicroBatchShape& micro_batch : micro_batches) {
                REQUIRE((micro_batch.tokens <= budget || micro_batch.samples.size() == 1));
                for (const int sample : micro_batch.samples) times[sample]++;
            }
        }
        REQUIRE(times == std::vector(samples.size(), 1));
    }
}

TEST_CASE("batch plan: ranks get even loads in the fewest micro-batches") {
    const BatchPlan plan = plan_batch({{50}, {20}, {30}, {60}, {40}}, 2, 1000);
    REQUIRE(plan.micro_batches[0].size() == 1);
    CHECK(plan.micro_batches[0][0].tokens == 110);
    CHECK(plan.micro_batches[1][0].tokens == 90);
}

TEST_CASE("batch plan: only images pay for the vision tower, and no micro-batch of several passes the limit") {
    const MemoryLimit limit{400, 0.5};
    const SampleShape text{100}, photo{100, 0, {{{10, 20}}}};  // which costs 200
    CHECK(plan_batch(std::vector(8, text), 1, 1000, 1, limit).micro_batches[0].size() == 2);
    CHECK(plan_batch(std::vector(8, photo), 1, 1000, 1, limit).micro_batches[0].size() == 4);
    CHECK(plan_batch({photo, text, photo, text, text, text}, 1, 1000, 1, limit).micro_batches[0].size() == 2);

    const Random random(0, "limits");
    uint64_t draws = 0;
    const auto up_to = [&](int most) { return static_cast<int>(random.bits(draws++) % most) + 1; };
    for (int trial = 0; trial < 300; trial++) {
        std::vector<SampleShape> samples(up_to(40));
        for (SampleShape& sample : samples)
            sample = {up_to(300), 0, std::vector<ImageShape>(up_to(3) - 1, {{4, up_to(60)}})};
        const int budget = up_to(700);
        size_t packed = 0;
        for (const std::vector<MicroBatchShape>& micro_batches :
             plan_batch(samples, up_to(5), budget, 1, limit).micro_batches) {
            for (const MicroBatchShape& micro_batch : micro_batches) {
                REQUIRE(((micro_batch.tokens <= budget && micro_batch.tokens + micro_batch.patches / 2 <= 400) ||
                         micro_batch.samples.size() == 1));
                packed += micro_batch.samples.size();
            }
        }
        REQUIRE(packed == samples.size());
    }
}

}  // namespace titanite::test
