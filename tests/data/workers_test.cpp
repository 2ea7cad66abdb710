// The loader's threads.
#include "data/workers.h"

#include <latch>

#include "core/error.h"
#include "tests/support/scratch.h"

namespace titanite::test {

TEST_CASE("workers: all the threads work at once, each turn is taken once, and an error reaches the caller") {
    Workers workers(4);
    std::latch together(4);
    workers.for_each(4, 0, [&](int64_t) { together.arrive_and_wait(); });

    const auto turns = map_on_threads(3, 3, [&](int64_t due) {
        std::vector<int> times(500);
        workers.for_each(500, due, [&](int64_t turn) { times[turn]++; });
        return times;
    });
    CHECK(turns == std::vector(3, std::vector(500, 1)));
    CHECK_THROWS_AS(workers.for_each(9, 0, [](int64_t turn) { EXPECT(turn != 5); }), RunError);
}

TEST_CASE("workers: an allowance bounds what is held at once, and lets a larger job run alone") {
    Allowance allowance(10);
    std::atomic<int64_t> held = 0;
    const auto seen = map_on_threads(200, 8, [&](int64_t turn) {
        const int64_t bytes = turn % 50 == 0 ? 25 : 4;
        int64_t with_mine = 0;
        allowance.spend(bytes, [&] {
            with_mine = held += bytes;
            std::this_thread::yield();
            held -= bytes;
        });
        return with_mine;
    });
    for (size_t turn = 0; turn < seen.size(); turn++) REQUIRE(seen[turn] <= (turn % 50 == 0 ? 25 : 10));
}

}  // namespace titanite::test
