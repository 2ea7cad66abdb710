// The learning rate at each step.
#include "parallel/optim/lr_schedule.h"

#include "tests/support/scratch.h"

namespace titanite::test {

TEST_CASE("schedule: the rates of transformers' schedulers") {
    const auto check = [](const LrSchedule& schedule, const std::vector<double>& expected) {
        for (int64_t step = 1; step <= schedule.steps; step++)
            CHECK(schedule.at(step) == doctest::Approx(expected[step - 1]));
    };
    check({LrShape::constant, 2, 0, 4, 2, 0}, {0, 1, 2, 2});
    check({LrShape::linear, 2, 0, 6, 2, 0}, {0, 1, 2, 1.5, 1, 0.5});
    check({LrShape::cosine, 2, 0, 3, 0, 0}, {2, 1.5, 0.5});
    check({LrShape::cosine, 2, 1, 3, 0, 0}, {2, 1.75, 1.25});
    check({LrShape::wsd, 2, 0, 6, 1, 3}, {0, 2, 2, 2, 1.5, 0.5});
}

}  // namespace titanite::test
