// The planner of shardings, and `plan` for a recommender.
#include <cmath>
#include <numeric>

#include "core/random.h"
#include "model/recommender/presets.h"
#include "model/recommender/sharding.h"
#include "tests/support/reference_case.h"

namespace titanite::test {

TEST_CASE("recommender: the planner gives each element one owner, and balances memory and look-ups") {
    const Random random(0, "tables");
    uint64_t draws = 0;
    for (int trial = 0; trial < 300; trial++) {
        RecommenderConfig config{.width = 32};
        const auto members = static_cast<int>(1 + random.bits(draws++) % 16);
        for (uint64_t count = 1 + random.bits(draws++) % 30; count > 0; count--) {
            config.tables.push_back({"", static_cast<int64_t>(std::pow(1e7, random.uniform(draws++))) + 5000,
                                     std::pow(100, random.uniform(draws++))});
        }
        const ShardingPlan plan(config, members);
        std::vector<double> memory(members), lookups(members);
        for (int table = 0; table < std::ssize(config.tables); table++) {
            const TableConfig& facts = config.tables[table];
            int64_t elements = 0;
            for (int member = 0; member < members; member++) {
                const int64_t part = plan.rows(table, member).count * plan.columns(plan.sharding(table), member).count;
                elements += part;
                memory[member] += static_cast<double>(part);
                lookups[member] +=
                    (facts.bag_size + 1) * static_cast<double>(part) / static_cast<double>(facts.rows * config.width);
            }
            CHECK(elements == facts.rows * config.width);
        }
        const auto imbalance = [&](const std::vector<double>& loads) {
            return std::ranges::max(loads) * members / std::accumulate(loads.begin(), loads.end(), 0.0);
        };
        CHECK(imbalance(memory) <= 1.3);
        CHECK(imbalance(lookups) <= 2.25);  // an even share, and the heaviest table that is left whole
    }
}

TEST_CASE("recommender: the planner copies small tables, splits huge ones, and leaves the rest whole") {
    RecommenderConfig config = RecommenderConfig::read({recommender_preset("dlrm-mlperf"), ""});
    config.batch_size = 65536;
    config.tables[1].sharding = Sharding::column;
    const ShardingPlan plan(config, 16);
    CHECK(plan.sharding(0) == Sharding::row);
    CHECK(plan.sharding(1) == Sharding::column);
    CHECK(plan.sharding(2) == Sharding::table);
    CHECK(plan.sharding(5) == Sharding::replicate);
}

TEST_CASE("recommender: MLPerf's fits 16 H100s, and placed towers talk only point to point") {
    const Words words = words_of("plan --model dlrm-mlperf --ranks 16 --batch-size 4096 --json");
    CHECK(succeed(words).json_lines()[0]["fits"] == true);
    const Json placed = succeed(words + words_of("--place sparse=0,4,8,12")).json_lines()[0];
    CHECK(placed["fits"] == true);
    CHECK(placed["calls_proved"] == true);
    for (const Json& calls : placed["traffic"]) {
        if (calls["members"] == 16) CHECK(calls["op"] == "all_reduce");  // of the gradient's norm
        if (calls["members"] == 16) CHECK(calls["bytes"] < 10'000);
    }
}

TEST_CASE("recommender: rows are counted in 64 bits") {
    const Scratch scratch;
    const fs::path model = scratch.copy(fixture("dlrm-narrow/model"), "model");
    patch_json(model / "config.json", R"({"tables": [{"name": "huge", "rows": 10000000000}]})");
    const auto plan_for = [&](const std::string& id) {
        const fs::path data =
            scratch.write("data.jsonl", R"({"label": 1, "dense": [1, 2, 3], "sparse": [[)" + id + "]]}");
        return Words{"plan", "--model", model, "--data", data, "--ranks", "2", "--json"};
    };
    const Json plan = succeed(plan_for("9999999999")).json_lines()[0];
    CHECK(plan["parameters"] > 20'000'000'000);
    CHECK(plan["ranks"][1]["weight_bytes"] > 40'000'000'000);
    check_refused(plan_for("10000000000"), {"data.jsonl:1", "id 10000000000 is outside the table huge"});
}

}  // namespace titanite::test
